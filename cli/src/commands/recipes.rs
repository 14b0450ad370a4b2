//! `lockstep recipes`: prints the built-in recipes.

use anyhow::Result;
use clap::Args;
use lockstep_common::recipe::BUILT_IN;

use crate::flags::built_in_recipe;
use crate::output::terminal;

/// List the built-in recipes, or print one as TOML
#[derive(Args)]
#[command(after_help = "Example:\n  lockstep recipes quick > mine.toml")]
pub struct Recipes {
    /// The recipe to print
    name: Option<String>,
}

impl Recipes {
    pub fn run(self) -> Result<()> {
        if let Some(name) = self.name {
            return terminal::print(built_in_recipe(&name)?.trim_end());
        }
        let summary = |text: &str| text.lines().next().unwrap_or_default().replace("# ", "");
        let rows = BUILT_IN.iter().map(|(name, text)| [name.to_string(), summary(text)]);
        terminal::print(&terminal::table(rows))
    }
}
