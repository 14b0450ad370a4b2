//! Who gets in, and what a worker that is let in can do wrong.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use futures::{StreamExt, stream};
use lockstep_common::Kernels;
use lockstep_proto::wire::{self, report};
use lockstep_proto::{Client, Token};
use tonic::Code;

use crate::support::{ENDLESS, Site, undisturbed};

async fn client(site: &Site, with_token: bool) -> Client {
    let token: Token = site.succeed("token").parse().unwrap();
    lockstep_proto::connect(&site.grpc.parse().unwrap(), with_token.then_some(&token))
        .await
        .unwrap()
}

/// Joins with this greeting, sends one more report, and returns how the stream ends.
async fn refusal(mut client: Client, hello: wire::Hello, next: wire::Report) -> tonic::Status {
    let hello = wire::Report { kind: Some(report::Kind::Hello(hello)), chunk: None };
    match client.work(stream::iter([hello, next]).chain(stream::pending())).await {
        Err(status) => status,
        Ok(orders) => {
            let mut errors = orders.into_inner().filter_map(async |order| order.err()).boxed();
            errors.next().await.unwrap()
        }
    }
}

fn http_code(site: &Site, path: &str, headers: &str) -> u16 {
    let mut stream = TcpStream::connect(&site.http).unwrap();
    write!(stream, "GET {path} HTTP/1.1\r\nConnection: close\r\n{headers}\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    assert!(!response.to_lowercase().contains("access-control"));
    response[9..12].parse().unwrap()
}

#[tokio::test]
async fn without_the_token_nobody_joins_or_reads_data() {
    let site = Site::new();
    let _coordinator = site.coordinator("");
    let job = site.until_job("waiting")["id"].as_str().unwrap().to_owned();
    let (mut stranger, request) =
        (client(&site, false).await, wire::ShardRequest { job, shard: 0 });
    assert_eq!(
        stranger.fetch_shard(request.clone()).await.unwrap_err().code(),
        Code::Unauthenticated
    );
    assert!(client(&site, true).await.fetch_shard(request).await.is_ok());
    assert!(stranger.get_status(wire::StatusRequest {}).await.is_ok(), "it listens on loopback");
    let refusals = [
        stranger.submit(stream::empty()).await.err(),
        stranger.control(wire::ControlRequest::default()).await.err(),
        stranger.get_epochs(wire::EpochsRequest::default()).await.err(),
        stranger.fetch_file(wire::FileRequest::default()).await.err(),
    ];
    assert_eq!(refusals.map(|status| status.unwrap().code()), [Code::Unauthenticated; 4]);
    let hello = wire::Hello::of_this_process(Kernels::vector()).unwrap();
    assert_eq!(
        refusal(stranger, hello, wire::Report::default()).await.code(),
        Code::Unauthenticated
    );

    for (path, mode) in [
        ("lockstep-state", 0o700),
        ("lockstep-state/credentials", 0o700),
        ("lockstep-state/credentials/key.pem", 0o600),
        ("lockstep-state/credentials/token", 0o600),
    ] {
        assert_eq!(
            site.path(path).metadata().unwrap().permissions().mode() & 0o777,
            mode,
            "{path}"
        );
    }
}

#[test]
fn a_token_lets_another_user_in_until_it_is_rotated() {
    let (site, elsewhere) = (Site::new(), Site::new());
    let coordinator = site.coordinator(&format!("{ENDLESS} --spread all"));
    let remote = |token: &str| {
        let words = format!("worker --threads 1 --name remote --coordinator {}", site.grpc);
        elsewhere.start(elsewhere.command(&words).env("LOCKSTEP_TOKEN", token))
    };
    let (token, _local) = (site.succeed("token"), site.worker("local"));
    let mut worker = remote(&token);
    site.until_worker("local", "working");
    let status = site.until_worker("remote", "working").to_string();
    assert!(status.contains("\"grpc\"") && status.contains("\"shared-memory\""));

    let rotated = site.succeed("token --rotate");
    worker.fails("wrong or revoked");
    let _worker = remote(&rotated);
    site.until_worker("remote", "working");
    site.until_worker("local", "working");

    remote(&token[..token.len() - 20]).fails("damaged or cut off");
    drop(elsewhere.coordinator(""));
    remote(&elsewhere.succeed("token")).fails("another coordinator's");
    assert!(!coordinator.log().contains(&token[10..40]));
}

#[test]
fn web_pages_of_other_origins_get_nothing() {
    let site = Site::new();
    let _coordinator = site.coordinator("");
    for (headers, code) in [
        ("Host: localhost:7421", 200),
        ("Host: [::1]:7421", 200),
        ("Host: 127.0.0.1:7421\r\nOrigin: http://127.0.0.1:7421", 200),
        ("Host: localhost:7421\r\nOrigin: http://localhost:3000", 403),
        ("Host: localhost:7421\r\nOrigin: null", 403),
        ("Host: rebound.example:7421", 403),
        ("Host: localhost.example", 403),
    ] {
        assert_eq!(http_code(&site, "/status", headers), code, "{headers}");
    }
}

#[test]
fn beyond_loopback_the_status_needs_the_token_or_a_flag() {
    let (site, elsewhere) = (Site::new(), Site::new());
    let everywhere =
        format!("--listen {} --http {}", site.grpc, site.http).replace("127.0.0.1", "0.0.0.0");
    let remote_status = format!("status --coordinator {}", site.grpc);
    let coordinator = site.coordinator(&everywhere);
    let bearer = format!("Host: any\r\nAuthorization: Bearer {}", site.succeed("token").trim());
    assert_eq!(http_code(&site, "/health", "Host: any"), 200);
    assert_eq!(http_code(&site, "/status", "Host: localhost"), 401);
    assert_eq!(http_code(&site, "/status", &format!("{bearer}x")), 401);
    assert_eq!(http_code(&site, "/status", &bearer), 200);
    elsewhere.fail(&remote_status, "a token is needed");
    assert!(site.succeed("status").contains("waiting"));

    drop(coordinator);
    let _coordinator = site.coordinator(&format!("{everywhere} --open-status"));
    assert_eq!(http_code(&site, "/status", "Host: localhost"), 200);
    assert!(elsewhere.succeed(&remote_status).contains("waiting"));
}

#[tokio::test]
async fn a_worker_that_does_not_fit_is_refused_with_the_reason() {
    let site = Site::new();
    let coordinator = site.coordinator("--spread all");
    let good = wire::Hello::of_this_process(Kernels::vector()).unwrap();
    let sum = |lines: u64, bytes: usize| wire::Report {
        kind: Some(report::Kind::Part(wire::Part { first_line: 1 << 30, ..Default::default() })),
        chunk: Some(wire::Chunk { lines, data: vec![0; bytes].into(), ..Default::default() }),
    };
    for (hello, report, reason) in [
        (wire::Hello { protocol_version: 99, ..good.clone() }, sum(0, 0), "protocol version 99"),
        (
            wire::Hello { arithmetic_version: 99, ..good.clone() },
            sum(0, 0),
            "arithmetic version 99",
        ),
        (
            wire::Hello { self_check: "0".into(), ..good.clone() },
            sum(0, 0),
            "its arithmetic differs",
        ),
        (good.clone(), sum(1, 64), "expected a gradient of"),
        (good.clone(), sum(1 << 40, 64), "larger than this job's largest"),
        (good.clone(), sum(1, 1 << 20), "too large"),
    ] {
        let status = refusal(client(&site, true).await, hello, report).await;
        assert!(
            status.code() == Code::FailedPrecondition && status.message().contains(reason),
            "{status}"
        );
        coordinator.says(reason);
    }
    let _worker = site.worker("honest");
    assert_eq!(site.until_job("done")["fingerprint"], undisturbed(2));
}

#[test]
fn a_name_stays_text() {
    let site = Site::new();
    let coordinator = site.coordinator("");
    let _worker = site.worker(&format!("a\x1b[2J\nERROR\u{202e}é{}", "x".repeat(500)));
    let name = format!("a\\u{{1b}}[2J\\nERROR\\u{{202e}}é{}", "x".repeat(51));
    site.until_worker(&name, "idle");
    assert!(coordinator.log().contains(&name) && site.succeed("status").contains(&name));
}
