//! The scheduler's clock. Time is an argument to every decision, so a simulation can supply it.

/// How long the coordinator has been running.
pub type Time = std::time::Duration;
