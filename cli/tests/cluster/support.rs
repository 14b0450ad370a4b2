//! Starts `lockstep` processes in a folder of their own, and watches them.

use std::collections::BTreeMap;
use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use lockstep_common::{Data, Dataset, Job, Kernels, Recipe};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

/// Only a hang takes this long. No test measures speed.
const PATIENCE: Duration = Duration::from_secs(120);

/// Small steps that touch every part of the state.
pub const RECIPE: &str = "hidden = [24]\noptimizer = 'adamw'\nlearning_rate = 0.001\nshift = 1\n\
    schedule = 'linear'\nbatch_size = 64\nshards = 8\nepochs = 2";

/// A job that no test waits for.
pub const ENDLESS: &str = "--set epochs=1000000";

/// A user's folder and home, with `recipe.toml`, `data/` and ports of its own.
pub struct Site {
    folder: TempDir,
    pub grpc: String,
    pub http: String,
}

/// It is killed when it is dropped.
pub struct Process {
    child: Child,
    log: PathBuf,
}

pub fn data() -> Data {
    Data { train: Dataset::synthetic(5000, 1), test: Dataset::synthetic(200, 2) }
}

/// The fingerprint of [`RECIPE`] with more epochs, trained in this process.
pub fn undisturbed(epochs: u64) -> String {
    undisturbed_with(&[format!("epochs={epochs}")])
}

/// The size of [`RECIPE`]'s parameters as they travel. Its state is three times that.
pub fn model_bytes() -> u64 {
    let job = Job::new(Recipe::parse(RECIPE, &[]).unwrap(), data(), None).unwrap();
    job.plan.network.bytes() as u64
}

pub fn undisturbed_with(settings: &[String]) -> String {
    let recipe = Recipe::parse(RECIPE, settings).unwrap();
    let job = Job::new(recipe, data(), None).unwrap();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    job.model(&pool.install(|| job.train_alone(Kernels::vector())).unwrap()).fingerprint()
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Below the ports that the system hands out, so that it is still free after a restart.
fn free_address() -> String {
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let first = 10_000 + (std::process::id() % 100) as u16 * 200;
    let next = || format!("127.0.0.1:{}", first + TAKEN.fetch_add(1, Ordering::Relaxed));
    std::iter::repeat_with(next).find(|address| TcpListener::bind(address).is_ok()).unwrap()
}

pub fn signal(process: u32, signal: Signal) {
    kill(Pid::from_raw(process as i32), signal).unwrap();
}

pub fn step(status: &Value) -> u64 {
    status["jobs"][0]["step"].as_u64().unwrap()
}

/// The state of the worker with this name, or "" if there is none.
pub fn state_of<'a>(status: &'a Value, name: &str) -> &'a str {
    let mut workers = status["workers"].as_array().unwrap().iter();
    workers
        .find(|worker| worker["name"] == name)
        .map_or("", |worker| worker["state"].as_str().unwrap())
}

impl Site {
    pub fn new() -> Self {
        let site = Self {
            folder: tempfile::tempdir().unwrap(),
            grpc: free_address(),
            http: free_address(),
        };
        std::fs::write(site.path("recipe.toml"), RECIPE).unwrap();
        ["data", "shm"].into_iter().for_each(|name| std::fs::create_dir(site.path(name)).unwrap());
        let Data { train, test } = data();
        for (split, set) in [("train", train), ("t10k", test)] {
            let labels: Vec<u8> = set.labels().iter().map(|&label| label as u8).collect();
            let sizes = [set.len(), set.shape().height, set.shape().width];
            for (kind, sizes, body) in
                [("images", &sizes[..], set.images()), ("labels", &sizes[..1], &labels)]
            {
                let mut bytes = vec![0, 0, 8, sizes.len() as u8];
                bytes.extend(sizes.iter().flat_map(|&size| (size as u32).to_be_bytes()));
                bytes.extend(body);
                let name = format!("data/{split}-{kind}-idx{}-ubyte", sizes.len());
                std::fs::write(site.path(&name), bytes).unwrap();
            }
        }
        site
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The names in one of its folders, sorted.
    pub fn list(&self, folder: impl AsRef<Path>) -> Vec<String> {
        let entries = self.folder.path().join(folder).read_dir().into_iter().flatten();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// `words` are split at spaces.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lockstep"));
        command.args(words.split(' ').filter(|word| !word.is_empty())).current_dir(&self.folder);
        command
            .env_clear()
            .env("HOME", self.path("home"))
            .env("LOCKSTEP_SHARED_MEMORY", self.path("shm"));
        command.envs([
            ("LOCKSTEP_COORDINATOR", &self.grpc),
            ("LOCKSTEP_LISTEN", &self.grpc),
            ("LOCKSTEP_HTTP", &self.http),
        ]);
        command
    }

    /// Returns stdout.
    #[track_caller]
    pub fn succeed(&self, words: &str) -> String {
        let Output { status, stdout, stderr } = self.command(words).output().unwrap();
        assert!(status.success(), "{words}: {}", String::from_utf8_lossy(&stderr));
        String::from_utf8(stdout).unwrap()
    }

    #[track_caller]
    pub fn fail(&self, words: &str, cause: &str) {
        self.start(&mut self.command(words)).fails(cause);
    }

    pub fn start(&self, command: &mut Command) -> Process {
        let log = tempfile::NamedTempFile::new_in(&self.folder).unwrap().keep().unwrap().1;
        let file = File::options().append(true).open(&log).unwrap();
        Process {
            child: command.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap(),
            log,
        }
    }

    /// Returns once it listens.
    pub fn coordinator(&self, flags: &str) -> Process {
        let process =
            self.start(&mut self.command(&format!("coordinator recipe.toml --data data {flags}")));
        process.says("listening");
        process
    }

    pub fn worker(&self, name: &str) -> Process {
        self.start(&mut self.command(&format!("worker --threads 1 --name {name}")))
    }

    /// Returns once it listens. It has only the jobs that have been submitted.
    pub fn idle_coordinator(&self) -> Process {
        let process = self.start(&mut self.command("coordinator --no-job"));
        process.says("listening");
        process
    }

    /// Returns the objects that it prints.
    #[track_caller]
    pub fn json(&self, words: &str) -> Vec<Value> {
        let lines = self.succeed(&format!("{words} --json"));
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Submits [`RECIPE`], and returns the id.
    #[track_caller]
    pub fn submit(&self, flags: &str) -> String {
        let events = self.json(&format!("submit recipe.toml --data data {flags}"));
        events[0]["id"].as_str().unwrap().to_owned()
    }

    /// Returns the status of the job with this id.
    #[track_caller]
    pub fn until_job_is(&self, id: &str, state: &str) -> Value {
        wait_for(&format!("{id} to be {state}"), || {
            let jobs = self.status()?["jobs"].take();
            jobs.as_array()?.iter().find(|job| job["id"] == id && job["state"] == state).cloned()
        })
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// The rows of a CSV file without quotes, by the names in its header.
    pub fn table(&self, name: &str) -> Vec<BTreeMap<String, String>> {
        let text = self.read(name);
        let mut lines = text.lines().map(|line| line.split(',').map(String::from));
        let header = lines.next().unwrap();
        lines.map(|cells| header.clone().zip(cells).collect()).collect()
    }

    pub fn bytes(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn status(&self) -> Option<Value> {
        self.get("status")
    }

    /// The JSON at a path of the HTTP port.
    pub fn get(&self, path: &str) -> Option<Value> {
        let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
        let mut response = agent.get(format!("http://{}/{path}", self.http)).call().ok()?;
        serde_json::from_reader(response.body_mut().as_reader()).ok()
    }

    #[track_caller]
    pub fn until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || self.status().filter(&holds))
    }

    #[track_caller]
    pub fn until_worker(&self, name: &str, state: &str) -> Value {
        self.until(&format!("{name} to be {state}"), |status| state_of(status, name) == state)
    }

    #[track_caller]
    pub fn until_job(&self, state: &str) -> Value {
        self.until(state, |status| status["jobs"][0]["state"] == state)["jobs"][0].take()
    }

    /// Waits until the job has got further than it is now.
    #[track_caller]
    pub fn goes_on(&self) {
        let before = step(&self.until("a status", |_| true));
        self.until("further steps", |status| step(status) > before + 10);
    }
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The most memory that it has had, in MiB.
    #[cfg(target_os = "linux")]
    pub fn peak_mib(&self) -> u64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() / 1024
    }

    pub fn signal(&self, signal: Signal) {
        self::signal(self.id(), signal);
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    #[track_caller]
    pub fn says(&self, words: &str) {
        wait_for(words, || self.log().contains(words).then_some(()));
    }

    #[track_caller]
    pub fn exit(&mut self) -> ExitStatus {
        wait_for("an exit", || self.child.try_wait().unwrap())
    }

    /// It must end with an error that names the cause, not with a panic.
    #[track_caller]
    pub fn fails(&mut self, cause: &str) {
        let (code, log) = (self.exit().code(), self.log());
        assert!(
            matches!(code, Some(1 | 2)) && log.contains(cause),
            "expected {cause:?}, got {code:?}: {log}"
        );
    }

    #[track_caller]
    pub fn terminate(&mut self) {
        self.signal(Signal::SIGTERM);
        assert_eq!(self.exit().code(), Some(0), "{}", self.log());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("--- {}\n{}", self.id(), lines[lines.len().saturating_sub(15)..].join("\n"));
        }
    }
}
