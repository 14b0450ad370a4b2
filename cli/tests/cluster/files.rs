//! `data`, `predict`, `import` and `export`, and the library's way to train.

use lockstep::{Job, Recipe, datasets};
use serde_json::Value;

use crate::support::{RECIPE, Site, undisturbed};

const MODEL: &str = "out/model.safetensors";

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn converted_data_trains_to_the_same_bits() {
    let site = Site::new();
    for (index, form) in
        ["idx", "csv", "png", "npz", "npz --normalize --flatten --one-hot"].into_iter().enumerate()
    {
        site.succeed(&format!("data convert data --out {index} --to {form}"));
        let done = site.succeed(&format!("train recipe.toml --data {index} --shape 5x7 --fresh"));
        assert!(done.contains(&undisturbed(2)), "{form}");
    }
    assert_eq!(site.list("runs").len(), 1, "they are one job");
    site.fail("data convert data --to csv --out 1", "exists already");
    site.fail("train --data 1", "--shape");

    let mut run = site.start(&mut site.command("train recipe.toml --data 1/train.csv --shape 5x7"));
    assert!(run.exit().success() && run.log().contains("500 of its images are held out"));
    let both =
        site.succeed("train recipe.toml --data 1/train.csv --test-data 1/test.csv --shape 5x7");
    assert!(both.contains(&undisturbed(2)));
}

#[test]
fn data_is_described_and_drawn() {
    let site = Site::new();
    let info = site.succeed("data info mnist");
    assert!(
        info.contains("train: 60000 images of 28 x 28")
            && info.contains("10 classes: 0 (980), 1 (1135)"),
        "{info}"
    );
    assert!(site.succeed("data info data/train-labels-idx1-ubyte").contains("[5000]"));
    let shown = site.succeed("data show mnist --split test --index 0,9999");
    assert!(
        shown.contains("#0  label 7") && shown.contains("#9999  label 6") && shown.contains('█')
    );
    site.succeed("data show mnist --random 7 --out sheet.png");
    assert!(std::fs::read(site.path("sheet.png")).unwrap().starts_with(b"\x89PNG"));
    site.fail("data show mnist --index 60000", "the last is 59999");
}

#[test]
fn class_names_reach_the_model_and_its_answers() {
    let site = Site::new();
    let rows =
        (0..200).map(|row| if row % 2 == 0 { "=up,255,255,0,0\n" } else { "down,0,0,255,255\n" });
    std::fs::write(site.path("train.csv"), rows.collect::<String>()).unwrap();
    std::fs::write(site.path("test.csv"), "p0,p1,p2,p3\n0,9,200,200\n200,200,0,9\n").unwrap();
    site.succeed("train softmax --data train.csv --out out");
    let answers = json_lines(&site.succeed(&format!("predict {MODEL} test.csv --json")));
    assert!(answers[0]["label"] == "down" && answers[0]["probabilities"][1].as_f64() > Some(0.9));
    site.succeed(&format!("predict {MODEL} test.csv --submission answers.csv"));
    assert_eq!(
        std::fs::read_to_string(site.path("answers.csv")).unwrap(),
        "ImageId,Label\n1,down\n2,'=up\n"
    );
    site.fail("train softmax --data test.csv", "has no labels");
    site.fail(&format!("eval {MODEL} --data test.csv"), "has no labels");

    std::fs::write(site.path("only.csv"), "down,0,0,255,255\n").unwrap();
    assert!(site.succeed(&format!("eval {MODEL} --data only.csv")).contains("(1 of 1)"));
    std::fs::write(site.path("other.csv"), "left,255,0,255,0\n").unwrap();
    site.fail(&format!("eval {MODEL} --data other.csv"), "a class \"left\"");
}

#[test]
fn an_export_imports_as_the_same_model() {
    let site = Site::new();
    site.succeed(
        "train recipe.toml --data data --out out --set hidden=[9,9,9] --set activation=tanh",
    );
    site.succeed(&format!("export {MODEL} --out weights.npz"));
    site.succeed("import weights.npz --out again --set activation=tanh --shape 5x7");
    assert_eq!(
        std::fs::read(site.path("again")).unwrap(),
        std::fs::read(site.path(MODEL)).unwrap()
    );
    site.fail("import weights.npz --out again --shape 5x7", "exists already");
    site.fail("import weights.npz --out other --set seed=1", "no part of a model");
    site.fail("import recipe.toml --out other", "not safetensors, npz");
    site.fail(&format!("export {MODEL} --out model.h5"), ".onnx or .npz");
    site.succeed("eval again --data data --mistakes mistakes.png");
    assert!(site.path("mistakes.png").exists());
}

#[tokio::test]
async fn the_library_trains_to_the_same_bits_and_reports_progress() {
    let site = Site::new();
    let data = datasets::load(&site.path("data"), None, None).unwrap();
    let (job, mut epochs) =
        (Job::new(Recipe::parse(RECIPE, &[]).unwrap(), data, None).unwrap(), Vec::new());
    let model = lockstep::train(job, &site.path("out"), |epoch| epochs.push(epoch.epoch)).await;
    assert_eq!((model.unwrap().fingerprint(), epochs), (undisturbed(2), vec![1, 2]));
}
