//! Workers that stand in for those of other hosts: they have ports, and a slow link to the
//! coordinator. On loopback alone, whether a route pays would depend on the machine's load.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use serde_json::Value;

use crate::support::{Process, Site, step, undisturbed_with};

/// The model takes about 100 ms over a slow link, far longer than a round trip or a shard.
const MODEL: &str = "hidden=[1500]";
const BYTES_PER_SECOND: f64 = 3e6;

pub const REACHABLE: &str = "127.0.0.1:0";
/// Linux lets a worker listen on loopback's broadcast address, but lets nobody dial that.
pub const UNREACHABLE: &str = "127.255.255.255:0";

/// A job, and the links to its coordinator. They are slow until [`Remote::finish`], so that the job
/// outlasts a test's faults on a machine of any speed.
pub struct Remote<'a> {
    site: &'a Site,
    settings: Vec<String>,
    relay: String,
    is_slow: Arc<AtomicBool>,
}

pub fn is_adder(status: &Value, name: &str) -> bool {
    let mut workers = status["workers"].as_array().unwrap().iter();
    workers.any(|worker| worker["name"] == name && worker["is_adder"] == true)
}

impl<'a> Remote<'a> {
    /// `settings` change the recipe, and are split at spaces.
    pub fn new(site: &'a Site, settings: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let remote = Self {
            site,
            settings: [MODEL].into_iter().chain(settings.split(' ')).map(String::from).collect(),
            relay: listener.local_addr().unwrap().to_string(),
            is_slow: Arc::new(AtomicBool::new(true)),
        };
        let (target, is_slow) = (site.grpc.clone(), remote.is_slow.clone());
        thread::spawn(move || {
            for worker in listener.incoming().flatten() {
                let Ok(coordinator) = TcpStream::connect(&target) else { continue };
                let ends = [worker, coordinator].map(Arc::new);
                for way in 0..2 {
                    let (ends, is_slow) = (ends.clone(), is_slow.clone());
                    thread::spawn(move || {
                        let _ = pass_on(&ends[way], &ends[1 - way], &is_slow);
                        ends[1 - way].shutdown(Shutdown::Both)
                    });
                }
            }
        });
        remote
    }

    pub fn coordinator(&self) -> Process {
        self.site.coordinator(&format!("--spread all --set {}", self.settings.join(" --set ")))
    }

    /// Returns once it works, so that its round trip is measured before the team changes again.
    pub fn worker(&self, name: &str, peer_address: &str) -> Process {
        let worker = self.site.start(&mut self.site.command(&format!(
            "worker --threads 1 --name {name} --transport grpc --coordinator {} \
             --token-file lockstep-state/credentials/token --peer-address {peer_address}",
            self.relay
        )));
        self.site.until_worker(name, "working");
        worker
    }

    /// Waits until these workers are adders, both before and after a round.
    #[track_caller]
    pub fn until_adders(&self, names: &[&str]) -> Value {
        let are_adders = |status: &Value| names.iter().all(|name| is_adder(status, name));
        let before = step(&self.site.until(&format!("{names:?} to be adders"), are_adders));
        self.site.until("a round with them", |status| are_adders(status) && step(status) > before)
    }

    /// Lets the job end, and checks its fingerprint.
    #[track_caller]
    pub fn finish(&self) {
        self.is_slow.store(false, Ordering::Relaxed);
        assert_eq!(self.site.until_job("done")["fingerprint"], undisturbed_with(&self.settings));
    }
}

fn pass_on(mut from: &TcpStream, mut to: &TcpStream, is_slow: &AtomicBool) -> io::Result<()> {
    to.set_nodelay(true)?;
    let mut buffer = vec![0; 1 << 15];
    while let count @ 1.. = from.read(&mut buffer)? {
        if is_slow.load(Ordering::Relaxed) {
            thread::sleep(Duration::from_secs_f64(count as f64 / BYTES_PER_SECOND));
        }
        to.write_all(&buffer[..count])?;
    }
    Ok(())
}
