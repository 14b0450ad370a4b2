//! What a coordinator and its clients both know of jobs: what was asked, and what came of it.

mod changes;
mod history;
mod inputs;
mod memory;
mod results;
mod selection;
mod spread;
mod submission;
mod ticket;

pub use changes::{changes, recipe_entries};
pub use history::{Curve, Epoch, Scores};
pub use inputs::{DATA_FILE_BYTES, InputFile, Inputs, MNIST, decode_data, sha256};
pub use memory::{MemoryNeeds, check_fits};
pub use results::{CURVES, EPOCHS, MODEL, RECIPE, RESULTS};
pub use selection::{LATEST, Selection};
pub use spread::Spread;
pub use submission::{Submission, SubmittedJob};
pub use ticket::{DesiredState, Settings, Ticket};
