//! The shapes of tiles in which a matrix product can be computed, and which is fastest for each.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;

use crate::driver::{Driver, Kernel, Launch};

const TABLE: &str = include_str!("../kernels/tiles.txt");

/// A product is timed by so many launches in a row.
const REPEATS: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Product {
    Forward,
    Backward,
    Gradient,
}

/// A product's kernel, with the part of the product that one of its blocks computes.
#[derive(Clone)]
pub struct Tile {
    pub kernel: Kernel,
    pub product: Product,
    height: usize,
    width: usize,
}

/// Remembers the fastest tile for each product that it has timed.
pub struct Tuner {
    driver: Arc<Driver>,
    tiles: Vec<Tile>,
    fastest: HashMap<(Product, [u32; 3]), Tile>,
}

impl Tile {
    /// Every row of the table.
    pub fn load_all(driver: &Driver) -> Result<Vec<Self>> {
        let rows = TABLE.lines().filter_map(|line| line.strip_prefix("TILE(")?.strip_suffix(')'));
        rows.map(|row| Self::load(driver, row)).collect()
    }

    /// One tile for each product. Over all `turn`s, every tile comes.
    pub fn pick(all: &[Self], turn: usize) -> Vec<Self> {
        let products = all.chunk_by(|a, b| a.product == b.product);
        products.map(|tiles| tiles[turn % tiles.len()].clone()).collect()
    }

    /// For a product of this size.
    pub fn blocks(&self, height: u32, width: u32) -> usize {
        (height as usize).div_ceil(self.height) * (width as usize).div_ceil(self.width)
    }

    fn load(driver: &Driver, row: &str) -> Result<Self> {
        let sizes: Vec<usize> = row.split(", ").flat_map(str::parse).collect();
        let [down, across, warps_down, warps_across, depth, stages, loaders] = sizes[..] else {
            unreachable!("the kernels were compiled from this row")
        };
        let (height, width) = (4 * down * warps_down, 8 * across * warps_across);
        // In a slab, each row that a chain goes along has four floats of padding.
        let (product, padded_rows) = match row.split(',').next() {
            Some("forward") => (Product::Forward, height),
            Some("backward") => (Product::Backward, height + width),
            _ => (Product::Gradient, 0),
        };
        let floats = stages * ((height + width) * depth + 4 * padded_rows);
        let threads = 32 * (warps_down * warps_across + loaders);
        let kernel = driver.kernel(&row.replace(", ", "_"), threads, floats * size_of::<f32>())?;
        Ok(Self { kernel, product, height, width })
    }
}

impl Tuner {
    pub fn new(driver: Arc<Driver>, tiles: Vec<Tile>) -> Self {
        Self { driver, tiles, fastest: HashMap::new() }
    }

    /// Returns `launch` of the fastest tile. For a `size` that is new, it runs them all to find out.
    pub fn fastest(
        &mut self,
        product: Product,
        size: [u32; 3],
        launch: impl Fn(&Tile) -> Launch,
    ) -> Result<Launch> {
        if !self.fastest.contains_key(&(product, size)) {
            self.fastest.insert((product, size), self.race(product, &launch)?);
        }
        Ok(launch(&self.fastest[&(product, size)]))
    }

    fn race(&self, product: Product, launch: impl Fn(&Tile) -> Launch) -> Result<Tile> {
        let mut tiles: Vec<_> = self.tiles.iter().filter(|tile| tile.product == product).collect();
        // Only those are timed that neither leave the device idle nor cut the work far too small.
        let (cores, blocks) = (self.driver.multiprocessors, |tile: &Tile| launch(tile).blocks);
        let fewest = (cores / 3).min(blocks(tiles[tiles.len() - 1]));
        let most = (16 * cores).max(4 * blocks(tiles[0]));
        tiles.retain(|tile| (fewest..=most).contains(&blocks(tile)));
        let mut best = (f32::INFINITY, tiles[0]);
        for &tile in tiles.iter().filter(|_| tiles.len() > 1) {
            let time = self.driver.time(&[(); REPEATS].map(|()| launch(tile)))?;
            best = if time < best.0 { (time, tile) } else { best };
        }
        Ok(best.1.clone())
    }
}
