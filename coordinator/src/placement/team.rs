//! Which workers take part in a step.
//!
//! Under `auto`, no formula could predict shared cores, slow links and caches. So now and then a
//! slightly different team, the *challenger*, is timed in a *trial* of a few steps, and replaces
//! the team if it is faster. Teams are compared by their *pace*: the job's seconds per sample.

use std::time::Duration;

use itertools::sorted;
use lockstep_common::Plan;
use lockstep_jobs::{Settings, Spread};
use tracing::info;

use super::forecast::Forecast;
use super::speed::{MAX_SECONDS, median};
use super::worker::{WorkerId, Workers};
use crate::time::Time;

/// A team is judged on at least this much time and this many measurements.
const WINDOW: Duration = Duration::from_millis(200);
const MIN_MEASUREMENTS: usize = 4;
/// A challenger wins if it takes less than this share of the team's time.
const WIN_RATIO: f64 = 0.95;
/// Its trial is cut short if it takes more than this.
const ABORT_RATIO: f64 = 1.5;
/// To keep trials under 2% of the job's time, the next waits 50 times as long as the last one cost.
const WAIT_PER_COST: f64 = 50.0;
const MIN_WAIT: Duration = Duration::from_secs(1);
/// The wait once every challenger has lost.
const LONG_WAIT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Team {
    /// Without trials, the team keeps the size that it starts with.
    runs_trials: bool,
    spread: Spread,
    shards: usize,
    round_samples: f64,
    /// The team is the first `size` of these that are usable.
    ranking: Vec<WorkerId>,
    size: usize,
    trial: Option<Trial>,
    /// The challengers that have lost to this team.
    beaten: Vec<Vec<WorkerId>>,
    next_trial_at: Time,
    /// The job's start, or the end of the last trial that a challenger lost.
    last_loss_at: Option<Time>,
    measure_standby_at: Time,
    /// The measurements of the team or the challenger, each with the time at which it came.
    paces: Vec<(Time, f64)>,
}

struct Trial {
    members: Vec<WorkerId>,
    pace_to_beat: f64,
    /// Its members have loaded their shards and been measured.
    has_begun: bool,
}

/// A first guess at whether two workers would finish a round sooner than one. They must save more
/// than a round trip costs, and more than it costs to move the parameters.
pub fn is_worth_splitting(plan: &Plan) -> bool {
    let samples = plan.most_round_samples();
    let work = samples as u64 * plan.network.work();
    plan.shards() > 1 && work >= 50_000_000.max(256 * plan.network.parameters() as u64)
}

impl Team {
    pub fn new(settings: &Settings, plan: &Plan) -> Self {
        let spread = settings.spread;
        let runs_trials = spread == Spread::Auto && !settings.workers_overlap;
        let (shards, round_samples) = (plan.shards() as usize, plan.most_round_samples() as f64);
        let size = match spread {
            Spread::Auto if runs_trials && is_worth_splitting(plan) => 2,
            Spread::Auto => 1,
            Spread::All | Spread::UpTo(_) => spread.max_workers(plan),
        };
        Self { runs_trials, spread, shards, round_samples, size, ..Self::default() }
    }

    pub fn admit(&mut self, now: Time, id: WorkerId) {
        self.ranking.push(id);
        self.beaten.clear();
        (self.next_trial_at, self.measure_standby_at) = (now + MIN_WAIT, now + MIN_WAIT);
    }

    pub fn remove(&mut self, id: WorkerId) {
        self.ranking.retain(|&other| other != id);
        self.trial = None;
        self.paces.clear();
    }

    /// Makes a worker the last to be chosen.
    pub fn demote(&mut self, id: WorkerId) {
        self.remove(id);
        self.ranking.push(id);
    }

    /// The members in ascending order, and the standby: the worker that is next in line.
    pub fn choose(&self, workers: &Workers) -> (Vec<WorkerId>, Option<WorkerId>) {
        let challenger = self.trial.as_ref().map(|trial| trial.members.clone());
        let mut members = challenger.unwrap_or_else(|| self.members(workers));
        members.sort();
        let standby = self.usable(workers).find(|id| members.binary_search(id).is_err());
        (members, standby)
    }

    pub fn reason_for_idle_worker(&self) -> String {
        match self.spread {
            _ if self.size == self.shards => format!("the job has only {} shard(s)", self.shards),
            Spread::UpTo(workers) => format!("the job was given --spread {workers}"),
            _ => format!("more than {} worker(s) would not make a step faster", self.size),
        }
    }

    /// Drops a member whose link slows the team, and calls off a trial that is not worth its cost.
    pub fn review(&mut self, now: Time, forecast: Forecast) {
        if !self.runs_trials {
            return;
        }
        let (workers, last_loss_at) = (forecast.workers, *self.last_loss_at.get_or_insert(now));
        let team = self.members(workers);
        if let Some(id) = forecast.slow_member(&team) {
            self.demote(id);
            self.size = team.len() - 1;
        }
        // A remote worker is tried only if it is expected to win. Any other challenger may be
        // expected to lose, but then the job must first have run long enough to afford that.
        let is_too_costly = |Trial { members, has_begun, .. }: &mut Trial| {
            let [old, new] = [&team, &*members].map(|team| forecast.round_seconds(team));
            let loss = (new - old) * MIN_MEASUREMENTS as f64;
            match forecast.adds_remote_worker(&team, members) {
                _ if *has_begun => false,
                true => new >= WIN_RATIO * old,
                false => WAIT_PER_COST * loss > (now - last_loss_at).as_secs_f64(),
            }
        };
        self.beaten.extend(self.trial.take_if(is_too_costly).map(|trial| trial.members));
    }

    /// The standby, if it is remote and it is time to measure it. It is timed on sums that nobody
    /// waits for, so that the forecast can tell whether a trial is worthwhile.
    pub fn standby_to_measure(&mut self, now: Time, workers: &Workers) -> Option<WorkerId> {
        if !self.runs_trials || now < self.measure_standby_at {
            return None;
        }
        let id = self.choose(workers).1?;
        let worker = &workers[&id];
        if worker.assignment.is_some() || worker.is_loading() || !worker.is_remote() {
            return None;
        }
        let wait = WAIT_PER_COST * worker.speed.seconds(self.round_samples, 2).min(MAX_SECONDS);
        self.measure_standby_at = now + MIN_WAIT.max(Duration::from_secs_f64(wait));
        Some(id)
    }

    /// Takes a measurement of the chosen members. With enough of them, a trial begins or ends.
    pub fn observe(&mut self, now: Time, pace: f64, workers: &Workers) {
        if !self.runs_trials || now + WINDOW < self.next_trial_at {
            return;
        }
        self.paces.push((now, pace));
        self.trial.iter_mut().for_each(|trial| trial.has_begun = true);
        let (count, elapsed) = (self.paces.len(), now - self.paces[0].0);
        // Before the window is over, the median is taken only at 4, 8, 16… measurements.
        if count < MIN_MEASUREMENTS || (elapsed < WINDOW && !count.is_power_of_two()) {
            return;
        }
        let pace = median(self.paces.iter().map(|&(_, pace)| pace));
        let should_abort = |trial: &Trial| pace > ABORT_RATIO * trial.pace_to_beat;
        if elapsed >= WINDOW || self.trial.as_ref().is_some_and(should_abort) {
            self.paces.clear();
            match self.trial.take() {
                None => self.begin_trial(now, pace, workers),
                Some(trial) => self.judge(now, trial, pace, elapsed),
            }
        }
    }

    fn begin_trial(&mut self, now: Time, pace_to_beat: f64, workers: &Workers) {
        let mut members: Vec<_> = self.usable(workers).collect();
        let others = members.split_off(self.size.min(members.len()));
        let share = self.round_samples / members.len().max(1) as f64;
        let seconds = |id: &WorkerId| {
            workers[id].speed.seconds(share, 0) + 2.0 * workers[id].link_seconds().unwrap_or(0.0)
        };
        members.sort_by(|a, b| seconds(a).total_cmp(&seconds(b)));
        let size = members.len();
        let room = others.len().min(self.shards - size);
        // As (fastest members kept, others added): twice the size, one more, one fewer, half the
        // size, and the slowest member replaced.
        let changes = [
            (size, size.min(room)),
            (size, room.min(1)),
            (size.saturating_sub(1), 0),
            (size / 2, 0),
            (size.saturating_sub(1), others.len().min(1)),
        ];
        let changes = changes.into_iter().filter(|&change| change != (size, 0) && change != (0, 0));
        let build = |(kept, new)| sorted([&members[..kept], &others[..new]].concat()).collect();
        match changes.map(build).find(|challenger: &Vec<_>| !self.beaten.contains(challenger)) {
            Some(members) => self.trial = Some(Trial { members, pace_to_beat, has_begun: false }),
            None => {
                // The standby goes to the back, so that the next trials add a different worker.
                others.first().into_iter().for_each(|&id| self.demote(id));
                self.beaten.clear();
                self.next_trial_at = now + LONG_WAIT;
            }
        }
    }

    fn judge(&mut self, now: Time, trial: Trial, pace: f64, elapsed: Duration) {
        let Trial { members, pace_to_beat, .. } = trial;
        if pace < WIN_RATIO * pace_to_beat {
            let gain = 100.0 * (1.0 - pace / pace_to_beat);
            let size = members.len();
            info!("a step takes {gain:.0}% less time on {size} worker(s), so they go on");
            self.ranking.sort_by_key(|id| !members.contains(id));
            self.size = size;
            self.beaten.clear();
            self.next_trial_at = now + MIN_WAIT;
        } else {
            let loss = elapsed.mul_f64((1.0 - pace_to_beat / pace).max(0.0));
            self.last_loss_at = Some(now);
            self.beaten.push(members);
            self.next_trial_at = now + MIN_WAIT.max(loss.mul_f64(WAIT_PER_COST));
        }
    }

    /// The team, whether or not a challenger is on trial.
    fn members(&self, workers: &Workers) -> Vec<WorkerId> {
        self.usable(workers).take(self.size).collect()
    }

    /// The workers that can be chosen, the first choice first.
    pub fn usable(&self, workers: &Workers) -> impl Iterator<Item = WorkerId> {
        self.ranking.iter().copied().filter(|id| workers[id].is_usable())
    }
}
