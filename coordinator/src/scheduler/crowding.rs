//! Finds the machines whose workers have more threads at work than cores to run them on.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::placement::worker::Profile;

/// A sentence for each such machine. It is named after the first of its workers.
pub(super) fn warnings<'a>(working: impl Iterator<Item = &'a Profile>) -> Vec<String> {
    let mut machines = BTreeMap::<_, Vec<_>>::new();
    for (worker, machine) in working.filter_map(|one| Some((one, one.machine.as_ref()?))) {
        machines.entry(&machine.id).or_default().push((worker, &machine.cores));
    }
    let warning = |workers: Vec<(&Profile, &Vec<u32>)>| {
        let threads: u64 = workers.iter().map(|(worker, _)| u64::from(worker.threads)).sum();
        // Each may be pinned to some of the cores, so count all that any of them may use.
        let cores = workers.iter().flat_map(|(_, cores)| *cores).unique().count() as u64;
        let (count, name) = (workers.len(), &workers[0].0.name);
        (threads > cores).then(|| {
            format!(
                "{count} worker(s) on the machine of {name} have {threads} threads at work on \
                 {cores} core(s), so the threads wait for each other"
            )
        })
    };
    machines.into_values().filter_map(warning).collect()
}

#[cfg(test)]
mod tests {
    use lockstep_proto::wire::Machine;

    use super::*;

    /// Each worker is its machine, its threads and its cores.
    #[track_caller]
    fn check(workers: &[(&str, u32, &[u32])], expected: &[&str]) {
        let profile = |&(id, threads, cores): &(&str, u32, &[u32])| {
            let machine =
                (!id.is_empty()).then(|| Machine { id: id.into(), cores: cores.into() }.into());
            Profile { name: id.to_owned(), threads, machine, ..Profile::default() }
        };
        let found = warnings(workers.iter().map(profile).collect_vec().iter());
        assert_eq!(found.len(), expected.len(), "{found:?}");
        assert!(found.iter().zip(expected).all(|(text, part)| text.contains(part)), "{found:?}");
    }

    #[test]
    fn threads_are_compared_with_all_the_cores_that_their_machines_workers_may_use() {
        check(&[("a", 1, &[0, 1]), ("a", 1, &[0, 1])], &[]);
        check(&[("a", 1, &[0]), ("a", 1, &[1])], &[]);
        check(&[("a", 2, &[0, 1]), ("b", 2, &[0, 1])], &[]);
        check(&[("", 9, &[]), ("", 9, &[])], &[]);
        check(&[("a", 1, &[0]), ("a", 1, &[0])], &["2 threads at work on 1 core"]);
        check(&[("a", 2, &[0, 1]), ("b", 1, &[0]), ("a", 2, &[1, 2])], &["of a have 4 threads"]);
        check(&[("a", u32::MAX, &[0]), ("a", u32::MAX, &[])], &["2 worker(s)"]);
    }
}
