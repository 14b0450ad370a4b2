//! How many of a job's workers take part in its steps: the value of `--spread`.

use std::num::NonZeroU32;
use std::str::FromStr;

use lockstep_common::{Plan, limits};
use lockstep_proto::wire;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Spread {
    /// As many as make a step fastest.
    #[default]
    Auto,
    /// All of them, up to the number of shards.
    All,
    /// As `All`, but no more than this many.
    UpTo(NonZeroU32),
}

impl Spread {
    pub fn max_workers(self, plan: &Plan) -> usize {
        match self {
            Self::Auto | Self::All => plan.shards() as usize,
            Self::UpTo(workers) => plan.shards().min(workers.get()) as usize,
        }
    }

    /// Whether a worker that owns every shard gets a lease. Otherwise every step is split.
    pub fn may_lease(self, plan: &Plan) -> bool {
        self == Self::Auto || self.max_workers(plan) == 1
    }

    pub fn of_request(request: &wire::Submission) -> Self {
        match NonZeroU32::new(request.spread_workers) {
            Some(workers) => Self::UpTo(workers),
            None if request.spread_all => Self::All,
            None => Self::Auto,
        }
    }

    pub fn write_to(self, request: &mut wire::Submission) {
        request.spread_all = self == Self::All;
        request.spread_workers = if let Self::UpTo(workers) = self { workers.get() } else { 0 };
    }
}

impl FromStr for Spread {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let limit = limits::WORKERS;
        match (text, text.parse::<NonZeroU32>()) {
            ("auto", _) => Ok(Self::Auto),
            ("all", _) => Ok(Self::All),
            (_, Ok(workers)) if workers.get() as usize <= limit => Ok(Self::UpTo(workers)),
            _ => Err(format!("expected auto, all or a number of workers from 1 to {limit}")),
        }
    }
}
