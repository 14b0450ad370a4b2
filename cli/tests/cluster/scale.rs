//! `scale`.

use nix::sys::signal::Signal;

use crate::support::{ENDLESS, Site, model_bytes, undisturbed_with, wait_for};

const SCALE: &str = "scale recipe.toml --data data";

#[test]
fn every_size_takes_the_same_steps_to_the_same_fingerprint() {
    let site = Site::new();
    let events =
        site.json(&format!("{SCALE} --set shards=2 --steps 100 --workers 2,3,1,2 --out out"));
    let fingerprint = undisturbed_with(&["shards=2", "steps=100"].map(String::from));
    assert!(events.len() == 4 && events.iter().all(|event| event["fingerprint"] == fingerprint));

    let rows = site.table("out/scale.csv");
    let column =
        |name: &str| Vec::from_iter(rows.iter().map(|row| row[name].parse::<f64>().unwrap()));
    for name in rows[0].keys().filter(|name| *name != "fingerprint") {
        assert!(
            column(name).into_iter().eq(events[..3].iter().map(|row| row[name].as_f64().unwrap()))
        );
    }
    assert_eq!([column("size"), column("workers")], [[1.0, 2.0, 3.0], [1.0, 2.0, 2.0]]);
    assert_eq!(column("speed_up")[2], column("seconds")[0] / column("seconds")[2]);
    // One worker gets a lease, so only split steps send the model out each time.
    assert_eq!(column("update_seconds")[0], 0.0);
    assert!(column("bytes_sent")[1] >= (100 * model_bytes()) as f64);
    assert!(site.read("out/scale.svg").contains("ideal"));
}

#[test]
fn a_long_job_is_cut_short_and_sizes_past_a_limit_are_named() {
    let site = Site::new();
    let threads = std::thread::available_parallelism().unwrap();
    let flags = format!("{ENDLESS} --set shards=1 --workers 1,2 --threads {threads}");
    let mut run = site.start(&mut site.command(&format!("{SCALE} {flags}")));
    assert!(run.exit().success());
    for part in
        ["timing 10000 step(s)", "SPEED-UP", "2 worker(s) on, the threads", "has 1 shard(s)"]
    {
        assert!(run.log().contains(part), "{part}");
    }
}

#[test]
fn earlier_results_are_replaced_only_when_asked() {
    let site = Site::new();
    let short = format!("{SCALE} --steps 2 --workers 1");
    site.write("out/scale.svg", "<svg>mine</svg>");
    site.fail(&format!("{short} --out out"), "pass --force");
    assert_eq!(site.list("out"), ["scale.svg"]);
    site.succeed(&format!("{short} --out out --force"));
    assert!(site.read("out/scale.svg").contains("speed-up"));

    site.succeed(&short);
    let folder = format!("runs/{}", site.list("runs")[0]);
    let first = site.read(&format!("{folder}/scale.csv"));
    site.succeed(&short);
    assert_eq!(site.read(&format!("{folder}/previous-1/scale.csv")), first);
}

#[test]
fn bad_input_and_ctrl_c_leave_nothing_behind() {
    let site = Site::new();
    for (flags, cause) in [
        ("--workers 1,,2", "--workers"),
        ("--workers 0", "--workers"),
        ("--steps 0", "--steps"),
        (
            "--workers 1,8 --set hidden=[999,999] --memory-mib 200",
            "with 8 worker(s) on this machine",
        ),
        ("--set optimizer=sgd --set learning_rate=1e30", "diverged"),
        ("--out recipe.toml", "cannot write"),
    ] {
        site.fail(&format!("{SCALE} {flags}"), cause);
    }
    let mut endless = site.command(&format!("{SCALE} --steps 1000000000"));
    std::fs::create_dir(site.path("tmp")).unwrap();
    let mut run = site.start(endless.env("TMPDIR", site.path("tmp")));
    wait_for("the first size", || site.list("tmp").pop());
    run.signal(Signal::SIGINT);
    assert_eq!(run.exit().code(), Some(130));
    assert_eq!([site.list("runs"), site.list("tmp")].concat(), [""; 0]);
}
