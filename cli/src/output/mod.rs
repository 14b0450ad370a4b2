//! What the commands print and write.

pub mod files;
pub mod report;
pub mod results;
pub mod scaling;
pub mod status;
pub mod sweep;
pub mod terminal;
