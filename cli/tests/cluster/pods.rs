//! What a coordinator and its workers meet in Kubernetes pods.

use std::os::unix::fs::symlink;

use crate::support::{ENDLESS, Site, state_of};

/// Puts the site's current credentials into a folder as the kubelet does: each file is a link
/// through `..data`, which is switched to a new version at once.
fn mount_secret(site: &Site, folder: &str, version: &str) {
    let folder = site.path(folder);
    std::fs::create_dir_all(folder.join(version)).unwrap();
    for name in ["token", "key.pem"] {
        let source = site.path("secret/credentials").join(name);
        std::fs::copy(source, folder.join(version).join(name)).unwrap();
        if !folder.join(name).is_symlink() {
            symlink(format!("..data/{name}"), folder.join(name)).unwrap();
        }
    }
    symlink(version, folder.join("..next")).unwrap();
    std::fs::rename(folder.join("..next"), folder.join("..data")).unwrap();
}

#[test]
fn a_rotated_secret_may_reach_the_pods_in_any_order() {
    let (site, own) = (Site::new(), "lockstep-state/credentials");
    site.succeed("token --create --state secret");
    for folder in [own, "early", "late"] {
        mount_secret(&site, folder, "..1");
    }
    let coordinator =
        site.coordinator(&format!("{ENDLESS} --spread all --publish-token {own}/token"));
    let worker = |name: &str| {
        site.start(
            &mut site
                .command(&format!("worker --threads 1 --name {name} --token-file {name}/token")),
        )
    };
    let late = worker("late");
    site.until_worker("late", "working");

    site.succeed("token --rotate --state secret");
    mount_secret(&site, "early", "..2");
    let early = worker("early");
    early.says("wrong or revoked");
    site.fail("worker --token-file early/token --join-timeout 1", "--join-timeout");

    mount_secret(&site, own, "..2");
    late.says("wrong or revoked");
    assert_ne!(state_of(&site.until_worker("early", "working"), "late"), "working");
    mount_secret(&site, "late", "..2");
    site.until_worker("late", "working");
    assert!(site.path(own).join("token").is_symlink(), "it wrote to the Secret");
    assert!(coordinator.log().contains("has been rotated"));
}

#[test]
#[cfg(target_os = "linux")]
fn one_variable_sizes_the_coordinators_pools() {
    // Those of tokio, and all of them.
    let threads = |cores: &str| {
        let site = Site::new();
        let process =
            site.start(site.command("coordinator --no-job").env("RAYON_NUM_THREADS", cores));
        process.says("listening");
        let tasks = std::fs::read_dir(format!("/proc/{}/task", process.id())).unwrap().flatten();
        let names: Vec<_> =
            tasks.flat_map(|task| std::fs::read_to_string(task.path().join("comm"))).collect();
        (names.iter().filter(|name| name.starts_with("tokio")).count(), names.len())
    };
    let (few, many) = (threads("1"), threads("64"));
    assert!(few.0 <= 4 && few.1 <= 16, "{few:?}");
    assert!(many.0 > 4 && many.1 >= 64 + 16, "{many:?}");
}
