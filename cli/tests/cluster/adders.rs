//! Workers that add each other's sums, and their ports.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use nix::sys::signal::Signal;

use crate::remote::{REACHABLE, Remote, UNREACHABLE, is_adder};
use crate::support::{Process, Site, wait_for};

const OPENED: &str = "the other workers of its team can reach it at ";

fn port_of(worker: &Process) -> String {
    worker.says(OPENED);
    worker.log().split_once(OPENED).unwrap().1.split_whitespace().next().unwrap().to_owned()
}

#[test]
fn adders_share_a_job_with_a_local_worker_and_one_that_they_cannot_reach() {
    // The last has a trunk, whose work overlaps with the transfers.
    let convolutional = "epochs=5 layers=['conv(4,3)','batch_norm','dense(900)','relu']";
    for settings in ["epochs=5", "epochs=20 sync_every=4 sync_warmup=2", convolutional] {
        let site = Site::new();
        let remote = Remote::new(&site, settings);
        let _coordinator = remote.coordinator();
        let _adders = ["first", "second"].map(|name| remote.worker(name, REACHABLE));
        let _others = [remote.worker("hidden", UNREACHABLE), site.worker("local")];
        site.until_worker("local", "working");
        let status = remote.until_adders(&["first", "second"]);
        assert!(!is_adder(&status, "local") && !is_adder(&status, "hidden"), "{status}");
        let row = |line: &str| line.starts_with("first ") && line.contains("working, adder");
        wait_for("the status to show it", || site.succeed("status").lines().any(row).then_some(()));
        remote.finish();
    }
}

#[test]
fn an_adder_is_killed_frozen_and_terminated() {
    let site = Site::new();
    let remote = Remote::new(&site, "epochs=10");
    let _coordinator = remote.coordinator();
    let names = ["killed", "terminated", "frozen", "spared"];
    let [killed, mut terminated, frozen, _spared] =
        names.map(|name| remote.worker(name, REACHABLE));
    remote.until_adders(&names);

    drop(killed);
    site.until_worker("killed", "lost");
    remote.until_adders(&names[1..]);

    frozen.signal(Signal::SIGSTOP);
    site.until_worker("frozen", "lost");
    remote.until_adders(&["terminated", "spared"]);
    frozen.signal(Signal::SIGCONT);
    remote.until_adders(&names[1..]);

    terminated.terminate();
    remote.until_adders(&names[2..]);
    remote.finish();
}

/// The tests of `Peers` have the callers that speak TLS.
#[test]
fn strangers_at_an_adders_port_are_hung_up_on_and_do_not_disturb_the_job() {
    let site = Site::new();
    let remote = Remote::new(&site, "epochs=5");
    let _coordinator = remote.coordinator();
    let names = ["first", "second"];
    let workers = names.map(|name| remote.worker(name, REACHABLE));
    remote.until_adders(&names);

    let call = |words: &[u8]| {
        let mut stream = TcpStream::connect(port_of(&workers[0])).unwrap();
        stream.write_all(words).unwrap();
        stream
    };
    for mut stranger in [&b""[..], b"GET / HTTP/1.1\r\n\r\n", &[0xff; 999]].map(call) {
        let mut answer = Vec::new();
        // Hanging up on unread bytes resets the connection.
        let _ = stranger.read_to_end(&mut answer);
        let is_tls_alert = matches!(answer[..], [21, _, _, 0, 2, _, _]);
        assert!(answer.is_empty() || is_tls_alert, "{answer:?}");
    }
    remote.until_adders(&names);
    remote.finish();
    workers.iter().for_each(|worker| assert!(!worker.log().contains("WARN"), "{}", worker.log()));
}

#[test]
fn a_worker_whose_port_is_taken_warns_and_works_beside_the_adders() {
    let (site, taken) = (Site::new(), TcpListener::bind(REACHABLE).unwrap());
    let (remote, address) = (Remote::new(&site, "epochs=5"), taken.local_addr().unwrap());
    let _coordinator = remote.coordinator();
    let _adders = ["first", "second"].map(|name| remote.worker(name, REACHABLE));
    let portless = remote.worker("portless", &address.to_string());
    portless.says(&format!("cannot listen on {address}"));
    portless.says("it works without peers");
    assert!(!is_adder(&remote.until_adders(&["first", "second"]), "portless"));
    remote.finish();
}

#[test]
#[cfg(target_os = "linux")]
fn a_worker_beside_its_coordinator_opens_no_port_unless_it_is_given_an_address() {
    let ports = |worker: &Process| {
        let own = |name: &str| format!("/proc/{}/{name}", worker.id());
        let files = std::fs::read_dir(own("fd")).unwrap().flatten();
        let files: Vec<_> = files.flat_map(|file| file.path().read_link()).collect();
        let is_its_port = |row: &&str| {
            let cells: Vec<_> = row.split_whitespace().collect();
            // These are the state, where 0A is LISTEN, and the inode.
            cells[3] == "0A" && files.contains(&format!("socket:[{}]", cells[9]).into())
        };
        let tables = ["net/tcp", "net/tcp6"].map(|name| std::fs::read_to_string(own(name)));
        tables.iter().flatten().flat_map(|table| table.lines()).filter(is_its_port).count()
    };
    let site = Site::new();
    let _coordinator = site.coordinator(&format!("{} --spread all", crate::support::ENDLESS));
    for (name, flags, expected) in [
        ("shared", "", 0),
        ("grpc", "--transport grpc", 0),
        ("any", "--transport grpc --peer-address 0.0.0.0:7422", 0),
        ("given", "--transport grpc --peer-address 127.0.0.1:0", 1),
    ] {
        let worker = site.start(&mut site.command(&format!("worker --name {name} {flags}")));
        site.until_worker(name, "working");
        assert_eq!(ports(&worker), expected, "{name}");
    }
}
