//! What decides a job's result: recipes, data, the network and its arithmetic.
//!
//! Nothing here knows of workers, connections or clocks. A job can be trained without them:
//!
//! ```
//! use lockstep_common::{Data, Dataset, Job, Kernels, Recipe};
//!
//! let recipe = Recipe::parse("hidden = [8]\nlearning_rate = 0.5\nepochs = 5", &[])?;
//! let data = Data { train: Dataset::synthetic(500, 1), test: Dataset::synthetic(100, 2) };
//! let job = Job::new(recipe, data, None)?;
//! let model = job.model(&job.train_alone(Kernels::vector())?);
//! assert!(model.evaluate(Kernels::vector(), &job.test)?.accuracy() > 0.9);
//! # anyhow::Ok(())
//! ```

pub mod limits;

mod data;
mod kernels;
mod layers;
mod model;
mod random;
mod tensor;
mod train;

pub use data::dataset::{Data, Dataset, all_names, natural_order};
pub use data::image::{PixelMap, Shape};
pub use kernels::Kernels;
pub use layers::{batch_norm::BatchNorm, block::Form, window::Window};
pub use model::builder::Stage;
pub use model::file::Model;
pub use model::network::{Functions, Network};
pub use model::prediction::{Evaluation, Prediction, evaluate};
pub use random::{Purpose, Random};
pub use tensor::{Line, PARALLEL_LINES, Tensor};
pub use train::recipe::{self, Recipe};
pub use train::state::{Diverged, PartSums, State, update_parts};
pub use train::tree::{Node, Sum, add_losses, add_sums};
pub use train::{job::Job, plan::Plan, self_check::self_check, trainer::Trainer};

/// Rises whenever the same recipe, data and seed would give other bits.
pub const ARITHMETIC_VERSION: u32 = 1;

#[cfg(target_endian = "big")]
compile_error!("tensors travel and are stored as little-endian memory");
