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

pub mod files;
pub mod limits;
pub mod recipe;

mod augment;
mod data;
mod evaluate;
mod job;
mod kernels;
mod model;
mod network;
mod optimizer;
mod passes;
mod plan;
mod random;
mod rounds;
mod self_check;
mod shards;
mod state;
mod tensor;
mod trainer;
mod tree;

pub use data::{Data, Dataset, PixelMap, Shape, all_names, natural_order};
pub use evaluate::{Evaluation, Prediction, evaluate};
pub use job::Job;
pub use kernels::Kernels;
pub use model::Model;
pub use network::{Functions, Network};
pub use plan::Plan;
pub use random::{Purpose, Random};
pub use recipe::Recipe;
pub use self_check::self_check;
pub use state::{Diverged, State, Sum};
pub use tensor::{Line, PARALLEL_LINES, Tensor};
pub use trainer::Trainer;
pub use tree::Node;

/// Rises whenever the same recipe, data and seed would give other bits.
pub const ARITHMETIC_VERSION: u32 = 1;

#[cfg(target_endian = "big")]
compile_error!("tensors travel and are stored as little-endian memory");
