//! A GPU as a device that jobs are opened on.

use std::sync::Arc;

use anyhow::{Context, Result};
use lockstep_common::device::{Backend, Device};
use lockstep_common::{Dataset, Kernels, Plan};

use crate::backend::GpuJob;
use crate::driver::{Driver, decline_if_full, find_gpu};
use crate::tiles::Tile;

/// The first GPU that the driver shows.
pub struct Gpu {
    driver: Arc<Driver>,
    tiles: Vec<Tile>,
    kernels: Kernels,
}

impl Gpu {
    /// `kernels` are for what is left to the processor.
    pub fn new(kernels: Kernels) -> Result<Self> {
        Self::start(kernels, true)
    }

    /// For tests: it launches kernels in the way that GPUs before Hopper need.
    pub fn without_overlap(kernels: Kernels) -> Result<Self> {
        Self::start(kernels, false)
    }

    /// For tests: this GPU with one tile for each product, in turn for every tile.
    pub fn with_each_tile(&self) -> impl Iterator<Item = Self> {
        let longest = self.tiles.chunk_by(|a, b| a.product == b.product).map(<[_]>::len).max();
        (0..longest.unwrap_or(0)).map(|turn| Self {
            driver: self.driver.clone(),
            tiles: Tile::pick(&self.tiles, turn),
            kernels: self.kernels,
        })
    }

    fn start(kernels: Kernels, may_overlap_launches: bool) -> Result<Self> {
        find_gpu()?;
        let driver = Driver::open(may_overlap_launches).context("cannot use the GPU")?;
        Ok(Self { tiles: Tile::load_all(&driver)?, driver: driver.into(), kernels })
    }
}

impl Device for Gpu {
    fn name(&self) -> String {
        self.driver.name.clone()
    }

    fn kernels(&self) -> Kernels {
        self.kernels
    }

    fn is_gpu(&self) -> bool {
        true
    }

    fn open(&self, plan: &Plan, evaluation_sets: &[Arc<Dataset>]) -> Result<Box<dyn Backend>> {
        let job = GpuJob::new(self.driver.clone(), self.tiles.clone(), plan, evaluation_sets);
        Ok(Box::new(job.map_err(decline_if_full)?))
    }
}
