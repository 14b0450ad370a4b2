//! A coordinator stays up under many clients, large inputs and jobs that are too large for it.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{ENDLESS, Process, Site, undisturbed};

const LARGE: &str = "--set hidden=[2000,2000] --set steps=2";

/// Runs `lockstep` under a shell's `ulimit`.
fn start_limited(site: &Site, limit: &str, words: &str) -> Process {
    let (inner, mut shell) = (site.command(words), Command::new("sh"));
    shell.args(["-c", &format!("ulimit {limit} && exec \"$@\""), "sh"]).arg(inner.get_program());
    shell.args(inner.get_args()).current_dir(site.path("")).env_clear();
    site.start(shell.envs(inner.get_envs().map(|(name, value)| (name, value.unwrap()))))
}

#[test]
fn idle_connections_leave_room_for_workers_checkpoints_and_the_status() {
    let site = Site::new();
    let coordinator = start_limited(&site, "-n 256", "coordinator --no-job");
    coordinator.says("listening");
    let _first = site.worker("first");
    site.until_worker("first", "idle");
    let connect = |address: &String| TcpStream::connect(address).unwrap();
    let mut idle: Vec<_> = (0..300).flat_map(|_| [&site.http, &site.grpc].map(connect)).collect();

    let _second = site.worker("second");
    site.submit("--wait --out out");
    assert!(site.succeed("status").contains(&undisturbed(2)));
    site.until_worker("second", "idle");
    let log = coordinator.log();
    assert!(!log.contains("is lost") && !log.contains("open files"), "{log}");
    // The last ones were displaced by nobody, so only the timeout closes them.
    for mut stream in idle.split_off(idle.len() - 2) {
        stream.set_read_timeout(Some(std::time::Duration::from_secs(100))).unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
}

#[test]
#[cfg(target_os = "linux")]
fn memory_does_not_grow_with_the_number_of_clients() {
    let site = Site::new();
    let (coordinator, _worker) = (site.idle_coordinator(), site.worker("only"));
    let id = site.submit(&format!("{LARGE} --set optimizer=sgd --wait"));
    let (token, picture, before) =
        (site.succeed("token"), vec![7; 32 << 20], coordinator.peak_mib());
    let call = |request: &str, body: &[u8]| {
        let mut stream = TcpStream::connect(&site.http).unwrap();
        let headers =
            format!("Authorization: Bearer {}\r\nContent-Length: {}", token.trim(), body.len());
        write!(stream, "{request} HTTP/1.1\r\nConnection: close\r\n{headers}\r\n\r\n").unwrap();
        let mut code = [0; 12];
        stream.write_all(body).and_then(|()| stream.read_exact(&mut code)).unwrap();
        // The rest of the answer stays unread for as long as the stream is kept.
        (String::from_utf8_lossy(&code[9..]).into_owned(), stream)
    };
    let download = format!("GET /jobs/{id}/files/model.safetensors");
    let clients: Vec<_> = std::thread::scope(|scope| {
        let client = || [call(&download, b""), call("POST /predict", &picture)];
        let threads: Vec<_> = (0..50).map(|_| scope.spawn(client)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert!(clients.iter().all(|[download, predict]| download.0 == "200" && predict.0 == "400"));
    assert!(coordinator.peak_mib() < before + 400, "{before} to {}", coordinator.peak_mib());
}

#[test]
fn clients_with_the_token_wait_for_room_and_are_not_dropped() {
    let site = Site::new();
    let coordinator = start_limited(&site, "-n 256", "coordinator --no-job");
    coordinator.says("listening");
    let token = site.succeed("token");
    let client = || {
        let mut stream = TcpStream::connect(&site.http).unwrap();
        let headers = format!("Authorization: Bearer {}\r\nContent-Length: 1", token.trim());
        write!(stream, "POST /predict HTTP/1.1\r\nConnection: close\r\n{headers}\r\n\r\n").unwrap();
        // Long enough for the clients behind it to have used up the room.
        std::thread::sleep(std::time::Duration::from_secs(1));
        let mut answer = String::new();
        stream.write_all(b"?").and_then(|()| stream.read_to_string(&mut answer)).unwrap();
        assert!(answer.contains("no job is done"), "{answer}");
    };
    std::thread::scope(|scope| (0..50).for_each(|_| drop(scope.spawn(client))));
}

#[test]
fn uploads_take_turns() {
    let site = Site::new();
    let _coordinator = site.idle_coordinator();
    let data = ["mnist", "mnist", "data", "data"].into_iter().zip(0..);
    let submit = |(data, seed)| {
        site.start(&mut site.command(&format!("submit quick --data {data} --set seed={seed}")))
    };
    for mut client in data.map(submit).collect::<Vec<_>>() {
        assert!(client.exit().success(), "{}", client.log());
    }
    assert_eq!(
        [site.list("lockstep-state/jobs").len(), site.list("lockstep-state/inputs").len()],
        [4, 2]
    );
}

#[test]
fn a_job_that_cannot_fit_is_refused_with_its_need() {
    let site = Site::new();
    let job = format!("recipe.toml --data data {LARGE}");
    site.fail(
        &format!("train {job} --memory-mib 200"),
        "needs about 503 MiB of memory with 1 worker(s)",
    );
    start_limited(&site, "-v 4000000", "train --set hidden=[9000,9000]").fails("which has 1.9 GiB");
    assert_eq!(site.list("runs"), [""; 0]);

    let coordinator = site.idle_coordinator();
    let id = site.submit(LARGE);
    drop(coordinator);
    let _coordinator = site.start(&mut site.command("coordinator --memory-mib 200"));
    let need = "needs about 313 MiB of memory at the coordinator, which has 200 MiB";
    assert!(site.until_job_is(&id, "failed")["reason"].to_string().contains(need));
    site.fail(&format!("submit {job} --set seed=1"), need);
    let _worker = site.start(&mut site.command("worker --name small --memory-mib 20"));
    site.until_worker("small", "idle");
    site.fail(
        &format!("submit {job} --set optimizer=sgd"),
        "at the largest worker, which has 20 MiB",
    );
    site.submit("--wait");
}

#[test]
fn a_job_that_crashes_the_coordinator_twice_fails_and_the_others_go_on() {
    let site = Site::new();
    let start = || start_limited(&site, "-c 0", "coordinator --no-job");
    let (mut coordinator, _workers) = (start(), [site.worker("first"), site.worker("second")]);
    coordinator.says("listening");
    let [small, large] =
        ["", "--set hidden=[99]"].map(|size| site.submit(&format!("{ENDLESS} {size}")));
    // Being killed is no job's fault.
    for signal in [Signal::SIGKILL, Signal::SIGABRT, Signal::SIGKILL, Signal::SIGABRT] {
        for id in [&small, &large] {
            site.until_job_is(id, "running");
        }
        coordinator.signal(signal);
        assert!(!coordinator.exit().success());
        coordinator = start();
    }
    assert!(site.until_job_is(&large, "failed")["reason"].to_string().contains("crashed twice"));
    site.until_job_is(&small, "running");
    site.succeed(&format!("resume {large}"));
    site.until_job_is(&large, "running");
}

#[test]
fn eval_and_predict_of_the_most_classes_stay_small() {
    let site = Site::new();
    site.write(
        "many.csv",
        (0..4096).map(|row| format!("{row},{},0,9,200\n", row % 256)).collect::<String>(),
    );
    site.succeed("train softmax --data many.csv --test-data many.csv --set steps=1 --out out");
    let text = site.succeed("eval out/model.safetensors --data many.csv");
    assert!(
        text.len() < 200_000 && text.contains("of 4096) on many.csv") && text.contains("times")
    );
    let lines = site.succeed("predict out/model.safetensors many.csv");
    assert!(
        lines.lines().zip(0..).all(|(line, row)| line.starts_with(&format!("many.csv #{row}: ")))
    );
    assert_eq!(lines.lines().count(), 4096);
}
