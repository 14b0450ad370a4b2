//! Several jobs on one coordinator: submitting, steering, fetching, and what outlasts a crash.

use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{ENDLESS, Site, undisturbed, wait_for};

const DIVERGING: &str = "--set optimizer=sgd --set learning_rate=1e30";

fn state_folder(site: &Site, folder: &str) -> Vec<String> {
    site.list(format!("lockstep-state/{folder}"))
}

#[test]
fn a_submitted_job_brings_its_data_and_leaves_results_that_run_again() {
    let (site, elsewhere) = (Site::new(), Site::new());
    let _cluster = (elsewhere.idle_coordinator(), elsewhere.worker("only"));
    let token = elsewhere.succeed("token");
    let remotely = |words: &str| {
        let mut command = site.command(&format!("{words} --coordinator {}", elsewhere.grpc));
        let mut process = site.start(command.env("LOCKSTEP_TOKEN", &token));
        assert!(process.exit().success(), "{}", process.log());
        process.log()
    };
    std::fs::remove_dir_all(elsewhere.path("data")).unwrap();
    let log = remotely("submit recipe.toml --data data --wait --out out");
    assert!(
        log.contains("sending") && log.contains("epoch 2/2") && log.contains(&undisturbed(2)),
        "{log}"
    );
    assert_eq!(
        site.list("out"),
        ["curves.svg", "epochs.csv", "full-recipe.toml", "model.safetensors"]
    );
    assert!(site.read("out/epochs.csv").lines().nth(2).unwrap().starts_with("2,158,5000,"));
    assert_eq!(site.read("out/curves.svg").matches("<circle").count(), 4);
    assert!(site.succeed("train out/full-recipe.toml").contains(&undisturbed(2)));

    assert!(!remotely("submit recipe.toml --data data --set seed=1 --wait").contains("sending"));
    let tuning = "recipe.toml --data data --from out/model.safetensors";
    let alone = site.json(&format!("train {tuning}")).pop().unwrap();
    assert!(
        remotely(&format!("submit {tuning} --wait"))
            .contains(alone["fingerprint"].as_str().unwrap())
    );
    assert_eq!(state_folder(&elsewhere, "inputs").len(), 2);
}

#[test]
fn jobs_of_other_sizes_share_the_workers_and_a_failure_disturbs_none() {
    let site = Site::new();
    let _coordinator = site.idle_coordinator();
    let endless = site.submit(&format!("{ENDLESS} --spread all"));
    let _workers = [site.worker("first"), site.worker("second")];
    site.until_worker("second", "working");
    site.fail(&format!("submit recipe.toml --data data {DIVERGING} --wait"), "diverged at step 2");
    for size in ["--set hidden=[300] --spread all", "--set hidden=[5]"] {
        let job = format!("recipe.toml --data data {size}");
        let [shared, alone] = ["submit --wait", "train"]
            .map(|how| site.json(&format!("{how} {job}")).pop().unwrap()["fingerprint"].take());
        assert!(shared == alone && shared.is_string());
    }
    let is_back = |worker: &Value| {
        worker["job"] == endless
            && worker["state"] == "working"
            && worker["transport"] == "shared-memory"
    };
    let status =
        site.until("both", |status| status["workers"].as_array().unwrap().iter().all(is_back));
    assert_eq!(status["events"][1]["kind"], "joined");
    assert_eq!(site.list("shm"), [""; 0]);
}

#[test]
fn pause_resume_cancel_and_remove_do_what_they_say() {
    let site = Site::new();
    let _cluster = (site.idle_coordinator(), site.worker("only"));
    let id = site.submit("--set epochs=300");
    site.until_job_is(&id, "running");
    site.goes_on();
    assert_eq!(site.succeed(&format!("pause {}", &id[..5])), format!("job {id}: paused\n"));
    let step = site.until_job_is(&id, "paused")["step"].as_u64().unwrap();
    assert_eq!(
        state_folder(&site, &format!("jobs/{id}/checkpoints")).pop().unwrap(),
        format!("step-{step:010}")
    );
    site.until_worker("only", "idle");
    site.fail("remove latest", "cancel it first");
    site.fail("fetch latest --out out", "its state is paused");
    site.succeed("resume latest");
    assert_eq!(site.until_job_is(&id, "done")["fingerprint"], undisturbed(300));
    site.fail("cancel latest", "its state is done");

    let mut waiting =
        site.start(&mut site.command(&format!("submit recipe.toml --data data {ENDLESS} --wait")));
    waiting.says("test accuracy");
    site.succeed("cancel latest");
    waiting.fails("was cancelled");
    site.succeed("remove latest");
    assert_eq!(
        (state_folder(&site, "jobs"), state_folder(&site, "inputs").len()),
        (vec![id.clone()], 1)
    );
    site.succeed(&format!("remove {id}"));
    assert_eq!([state_folder(&site, "jobs"), state_folder(&site, "inputs")], [[""; 0]; 2]);
    site.fail("resume latest", "has no jobs");
}

#[test]
fn jobs_their_states_and_their_histories_outlast_a_crash() {
    let site = Site::new();
    let (coordinator, _worker) = (site.idle_coordinator(), site.worker("only"));
    let done = site.submit("--wait");
    let failed = site.submit(DIVERGING);
    site.until_job_is(&failed, "failed");
    let [paused, cancelled] = ["pause", "cancel"].map(|verb| {
        let id = site.submit(&format!("{ENDLESS} --set seed={}", verb.len()));
        site.until("an epoch", |status| status["jobs"][0]["loss"].is_number());
        site.succeed(&format!("{verb} {id}"));
        id
    });
    let settled = site.status().unwrap()["jobs"].take();
    let mut waiting =
        site.start(&mut site.command("submit recipe.toml --data data --set epochs=300 --wait"));
    waiting.says("test accuracy");
    let queued = site.submit("--set epochs=3");

    coordinator.signal(Signal::SIGKILL);
    drop(coordinator);
    std::fs::remove_dir_all(site.path("data")).unwrap();
    waiting.says("still waiting");
    let _coordinator = site.start(&mut site.command("coordinator"));
    assert!(
        waiting.exit().success() && waiting.log().contains(&undisturbed(300)),
        "{}",
        waiting.log()
    );
    assert_eq!(waiting.log().matches("test accuracy").count(), 301);
    assert_eq!(site.until_job_is(&queued, "done")["fingerprint"], undisturbed(3));
    let states = [(cancelled, "cancelled"), (paused, "paused"), (failed, "failed"), (done, "done")];
    assert_eq!(Value::from_iter(states.map(|(id, state)| site.until_job_is(&id, state))), settled);
}

#[test]
fn naming_another_job_at_the_start_pauses_the_last_and_a_removed_one_stays_away() {
    let site = Site::new();
    let coordinator = site.coordinator(ENDLESS);
    let first = site.until_job("waiting")["id"].as_str().unwrap().to_owned();
    drop(coordinator);
    let coordinator = site.coordinator("");
    site.until_job_is(&first, "paused");
    site.succeed(&format!("cancel latest {first}"));
    site.succeed(&format!("remove latest {first}"));
    drop(coordinator);
    let _coordinator = site.start(&mut site.command("coordinator"));
    assert_eq!(site.until("a status", |_| true)["jobs"], Value::Array(Vec::new()));
}

#[test]
fn damaged_data_fails_its_job_until_it_is_sent_again() {
    let site = Site::new();
    let coordinator = site.idle_coordinator();
    let id = site.submit("");
    drop(coordinator);
    let input = format!("lockstep-state/inputs/{}", state_folder(&site, "inputs")[0]);
    std::fs::write(site.path(&input), "damaged").unwrap();
    let _cluster = (site.idle_coordinator(), site.worker("only"));
    assert!(
        site.until_job_is(&id, "failed")["reason"]
            .as_str()
            .unwrap()
            .contains("submit the job again")
    );
    site.submit("");
    assert_eq!(site.until_job_is(&id, "done")["fingerprint"], undisturbed(2));
}

#[test]
fn results_are_replaced_only_when_asked() {
    let site = Site::new();
    let _cluster = (site.idle_coordinator(), site.worker("only"));
    let id = site.submit("--wait --out out");
    site.succeed("fetch latest --out out");
    site.submit("--wait --fresh");
    assert!(site.path(&format!("lockstep-state/jobs/{id}/previous-1/epochs.csv")).exists());

    site.submit("--set seed=1 --wait");
    site.fail("fetch latest --out out", "exists already, with another content");
    assert!(site.succeed("eval out/model.safetensors --data data").contains(&undisturbed(2)));
    site.succeed("fetch latest --out out --force");
    assert!(site.read("out/full-recipe.toml").contains("seed = 1"));
    site.fail("fetch latest --only ../../credentials/token --out -", "no such file");
}

#[test]
fn a_recipe_comes_in_by_stdin_and_a_model_goes_out_by_stdout() {
    let site = Site::new();
    let _cluster = (site.idle_coordinator(), site.worker("only"));
    let recipe = std::fs::File::open(site.path("recipe.toml")).unwrap();
    assert!(site.start(site.command("submit - --data data --wait").stdin(recipe)).exit().success());
    let model = std::fs::File::create(site.path("model.safetensors")).unwrap();
    assert!(site.command("fetch latest --out -").stdout(model).status().unwrap().success());
    let [by_file, by_job] =
        ["model.safetensors", "latest"].map(|model| site.json(&format!("predict {model} data")));
    assert!(by_file == by_job && by_job.len() == 200);
}

#[test]
fn bad_requests_get_their_cause_named_and_leave_nothing() {
    let (site, stranger) = (Site::new(), Site::new());
    site.fail("submit recipe.toml", "cannot reach a coordinator");
    site.fail("coordinator quick --no-job", "--no-job");
    let _coordinator = site.idle_coordinator();
    for (words, cause) in [
        ("submit", "RECIPE"),
        ("submit recipe.toml --out out", "--wait"),
        ("submit recipe.toml --data data --set validation=5000", "leaves none"),
        (
            "submit recipe.toml --data data --sweep hidden=[5],[60000,60000]",
            "with hidden=[60000,60000]",
        ),
        ("submit recipe.toml --data data --sweep shift=1,1.0", "the same job"),
        ("predict 3f9a data", "has no jobs"),
    ] {
        site.fail(words, cause);
    }
    assert_eq!([state_folder(&site, "jobs"), state_folder(&site, "inputs")], [[""; 0]; 2]);

    site.submit("");
    site.fail("pause 0000000", "there is no job or sweep");
    for words in ["submit recipe.toml --data data", "cancel latest"] {
        stranger.fail(&format!("{words} --coordinator {}", site.grpc), "a token is needed");
    }
}

#[test]
fn the_log_can_be_json_to_its_last_line() {
    let site = Site::new();
    let mut command = site.command("coordinator recipe.toml --data data --log-format json");
    let (coordinator, _worker) = (site.start(&mut command), site.worker("only"));
    coordinator.says("to train again");
    let mut second = site.start(&mut command);
    second.fails("another coordinator");
    let log = coordinator.log() + &second.log();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let id = &site.until_job("done")["id"];
    let is_epoch = |line: &&Value| line["message"].as_str().unwrap().starts_with("epoch");
    assert_eq!(
        lines.iter().filter(is_epoch).map(|line| &line["span"]["id"]).collect::<Vec<_>>(),
        [id, id]
    );
    assert_eq!(lines.last().unwrap()["level"], "ERROR");
}

#[test]
fn status_keeps_watching_through_a_restart() {
    let site = Site::new();
    let coordinator = site.idle_coordinator();
    let watching = site.start(&mut site.command("status --watch"));
    watching.says("no jobs");
    drop(coordinator);
    watching.says("cannot be reached");
    let _cluster = (site.coordinator(ENDLESS), site.worker("only"));
    ["worker only joined", " left", "test accuracy"]
        .into_iter()
        .for_each(|words| watching.says(words));
    drop(_cluster.1);
    wait_for("the loss", || watching.log().contains("ago  worker only is lost").then_some(()));
}

#[test]
fn every_command_has_an_example_and_bash_completes_it() {
    let site = Site::new();
    std::fs::write(site.path("completions"), site.succeed("completions bash")).unwrap();
    let complete = |words: &str| {
        let script = format!(
            "source completions; COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _lockstep lockstep \"${{COMP_WORDS[COMP_CWORD]}}\" \"${{COMP_WORDS[COMP_CWORD-1]}}\"; echo ${{COMPREPLY[@]}}"
        );
        let mut bash = Command::new("bash");
        let output =
            bash.args(["-c", &script]).current_dir(site.path("")).stderr(Stdio::inherit()).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert_eq!(complete("lockstep submit --sw"), "--sweep\n");
    let commands = complete("lockstep ''");
    let commands: Vec<_> = commands
        .split_whitespace()
        .filter(|word| !word.starts_with('-') && *word != "help")
        .collect();
    assert!(commands.contains(&"fetch"), "{commands:?}");
    for command in commands {
        assert!(site.succeed(&format!("{command} --help")).contains("Example"), "{command}");
    }
}

#[test]
fn the_default_recipe_is_trained_only_where_none_is_named() {
    for (named, expected) in [("", "softmax"), ("recipe.toml", "recipe")] {
        let site = Site::new();
        let words = format!("coordinator {named} --data data --default-recipe softmax");
        let _coordinator = site.start(&mut site.command(&words));
        let name = site.until_job("waiting")["name"].take();
        assert!(name.as_str().unwrap().starts_with(expected), "{name}");
    }
}
