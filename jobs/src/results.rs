//! The names of the files that a finished job leaves for its user.

pub const MODEL: &str = "model.safetensors";
pub const RECIPE: &str = "full-recipe.toml";
pub const EPOCHS: &str = "epochs.csv";
pub const CURVES: &str = "curves.svg";
pub const RESULTS: [&str; 4] = [MODEL, RECIPE, EPOCHS, CURVES];
