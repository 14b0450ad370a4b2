//! Results go to stdout; logs and progress go to stderr. Control characters are escaped in both.

use std::io::{IsTerminal, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use clap::ValueEnum;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use itertools::Itertools;
use lockstep_jobs::{Epoch, Scores};
use lockstep_proto::one_line;
use tracing_subscriber::EnvFilter;

/// The progress bar, hidden until [`start_progress`]. It is redrawn below each line of output.
pub static PROGRESS: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);

static LOG_IS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// LOCKSTEP_LOG replaces `default_filter`.
pub fn start_log(default_filter: &str, format: LogFormat) {
    let filter = EnvFilter::try_from_env("LOCKSTEP_LOG").unwrap_or_else(|_| default_filter.into());
    let log = tracing_subscriber::fmt()
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(|| Stderr)
        .log_internal_errors(false);
    LOG_IS_JSON.store(format == LogFormat::Json, Ordering::Relaxed);
    match format {
        LogFormat::Text => log.with_env_filter(filter).init(),
        LogFormat::Json => {
            // Whatever the filter says, the lines that `note` logs must get through.
            let notes = format!("{}=info", module_path!()).parse().expect("it is a directive");
            let log = log.json().flatten_event(true).with_span_list(false);
            log.with_env_filter(filter.add_directive(notes)).init()
        }
    }
}

/// Shows the bar, if stderr is a terminal.
pub fn start_progress() -> Result<()> {
    PROGRESS.set_style(ProgressStyle::with_template("{wide_bar} {percent:>3}%  {msg:48}")?);
    if !LOG_IS_JSON.load(Ordering::Relaxed) {
        PROGRESS.set_draw_target(ProgressDrawTarget::stderr());
    }
    Ok(())
}

/// Unlike `println!`, it does not panic when the reader has gone.
pub fn print(text: &str) -> Result<()> {
    Ok(PROGRESS.suspend(|| writeln!(std::io::stdout(), "{}", escape_controls(text)))?)
}

/// A remark on stderr, which is a line of the log if that is JSON.
pub fn note(text: &str) {
    match LOG_IS_JSON.load(Ordering::Relaxed) {
        true => tracing::info!("{text}"),
        false => drop(Stderr.write_all(format!("{}\n", escape_controls(text)).as_bytes())),
    }
}

pub fn error(error: &anyhow::Error) {
    match LOG_IS_JSON.load(Ordering::Relaxed) {
        true => tracing::error!("{error:#}"),
        false => note(&format!("error: {error:#}")),
    }
}

/// Aligned columns without borders.
pub fn table(rows: impl IntoIterator<Item = impl IntoIterator<Item = String>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(|cell| one_line(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

pub fn epoch_line(epoch: &Epoch, epochs: u64) -> String {
    let Epoch { epoch, loss, scores, train_seconds, .. } = epoch;
    let width = epochs.to_string().len();
    let scores = accuracies(scores);
    format!("epoch {epoch:width$}/{epochs}  loss {loss:.4}  {scores}  {train_seconds:.2} s")
}

pub fn accuracies(scores: &Scores) -> String {
    let all = [
        ("training", scores.train_accuracy),
        ("validation", scores.validation_accuracy),
        ("test accuracy", Some(scores.test_accuracy)),
    ];
    all.iter().filter_map(|&(set, share)| Some(format!("{set} {}", percent(share?)))).join(", ")
}

/// Escapes what a terminal would act on, in a way that JSON reads back.
pub fn escape_controls(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.replace("\r\n", "\n").chars() {
        match character.is_control() && character != '\n' {
            true => escaped += &format!("\\u{:04x}", u32::from(character)),
            false => escaped.push(character),
        }
    }
    escaped
}

/// Writes to stderr without garbling the progress bar.
struct Stderr;

impl Write for Stderr {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        PROGRESS.suspend(|| std::io::stderr().write(bytes))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
