//! What the HTTP port serves, and to whom. `.ci/dashboard.py` tests the page in a browser.

use serde_json::Value;

use crate::support::Site;

/// A POST if there is a body. Returns the status code and the answer.
fn call(site: &Site, path: &str, key: &str, body: Option<&[u8]>) -> (u16, Vec<u8>) {
    let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
    let (agent, url) = (ureq::Agent::from(config.build()), format!("http://{}{path}", site.http));
    let bearer = format!("Bearer {}", key.trim());
    let mut response = match body {
        Some(body) => agent.post(url).header("authorization", bearer).send(body),
        None => agent.get(url).header("authorization", bearer).call(),
    }
    .unwrap();
    (response.status().as_u16(), response.body_mut().read_to_vec().unwrap())
}

#[track_caller]
fn json((code, body): (u16, Vec<u8>)) -> Value {
    assert_eq!(code, 200, "{}", String::from_utf8_lossy(&body));
    serde_json::from_slice(&body).unwrap()
}

fn viewer_key(site: &Site) -> String {
    site.succeed("dashboard").split_once("/#key=").unwrap().1.trim().to_owned()
}

#[test]
fn any_finished_job_predicts_and_evaluates_as_its_file_does() {
    let site = Site::new();
    let _cluster = (site.idle_coordinator(), site.worker("only"));
    site.succeed("data show data --out picture.png");
    let (key, picture) = (viewer_key(&site), std::fs::read(site.path("picture.png")).unwrap());
    assert_eq!(call(&site, "/predict", &key, Some(&picture)).0, 404);

    let ids = [1, 2]
        .map(|seed| site.submit(&format!("--set seed={seed} --set steps=20 --wait --out {seed}")));
    for (query, folder) in [(format!("?job={}", ids[0]), 1), (String::new(), 2)] {
        let served = json(call(&site, &format!("/predict{query}"), &key, Some(&picture)));
        let own = site.json(&format!("predict {folder}/model.safetensors picture.png")).remove(0);
        assert_eq!(
            (&served["label"], &served["probabilities"]),
            (&own["label"], &own["probabilities"])
        );
    }
    for (path, body, code) in [
        ("/predict", &b"no picture"[..], 400),
        ("/predict", &picture[..100], 400),
        ("/predict?job=0000", &picture, 404),
        ("/predict?jbo=0000", &picture, 400),
    ] {
        assert_eq!(call(&site, path, &key, Some(body)).0, code, "{path}");
    }

    let job = |what| call(&site, &format!("/jobs/{}/{what}", ids[0]), &key, None);
    let (served, own) =
        (json(job("evaluation")), site.json("eval 1/model.safetensors --data data").remove(0));
    assert_eq!(served["confusion"], own["confusion"]);
    assert_eq!(
        served["mistakes"].as_array().unwrap().len() as u64,
        200 - own["correct"].as_u64().unwrap()
    );
    assert_eq!(json(job("weights"))["images"].as_array().unwrap().len(), 24);
    assert_eq!(json(job("epochs"))[0]["test_accuracy"], own["accuracy"]);
    assert_eq!(
        job("files/model.safetensors").1,
        std::fs::read(site.path("1/model.safetensors")).unwrap()
    );
    assert_eq!(job("files/..%2F..%2Fcredentials%2Ftoken").0, 404);
}

#[test]
fn images_models_and_predictions_need_the_token_or_the_key_until_it_is_rotated() {
    let site = Site::new();
    let (coordinator, _worker) = (site.coordinator(""), site.worker("only"));
    let id = site.until_job("done")["id"].as_str().unwrap().to_owned();
    let (token, key) = (site.succeed("token"), viewer_key(&site));
    let codes = |secret: &str| {
        let job = |what| call(&site, &format!("/jobs/{id}/{what}"), secret, None).0;
        let predict = call(&site, "/predict", secret, Some(b"")).0;
        [job("epochs"), job("evaluation"), job("weights"), job("files/model.safetensors"), predict]
    };
    let (admitted, refused) = ([200, 200, 200, 200, 400], [200, 401, 401, 401, 401]);
    assert_eq!([codes(&token), codes(&key), codes("wrong")], [admitted, admitted, refused]);
    site.succeed("token --rotate");
    assert_eq!(
        [codes(&token), codes(&key), codes(&viewer_key(&site))],
        [refused, refused, admitted]
    );
    assert!(!coordinator.log().contains(&key));
}

#[test]
fn metrics_have_the_statuss_figures_and_names_stay_text() {
    let site = Site::new();
    let _cluster = (site.coordinator(""), site.worker("a\"}\\b"));
    let job = site.until_job("done");
    let metrics = String::from_utf8(call(&site, "/metrics", "", None).1).unwrap();
    let labels = format!("{{job_id={},name=\"recipe\"}}", job["id"]);
    for line in [
        "lockstep_jobs{state=\"done\"} 1".to_owned(),
        format!("lockstep_job_steps_done{labels} 158"),
        format!("lockstep_job_loss{labels} {}", job["loss"]),
        r#"lockstep_worker_samples_total{worker="a\"}\\b"} 10000"#.to_owned(),
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} in {metrics}");
    }
}

#[test]
fn a_picture_that_the_coordinator_has_no_memory_for_is_refused() {
    let site = Site::new();
    let (_coordinator, _worker) = (site.coordinator("--memory-mib 8"), site.worker("only"));
    site.until_job("done");
    let codes = [1, 200].map(|count| {
        site.succeed(&format!("data show data --random {count} --out {count}.png"));
        call(&site, "/predict", &viewer_key(&site), Some(&site.bytes(&format!("{count}.png")))).0
    });
    assert_eq!(codes, [200, 400]);
}
