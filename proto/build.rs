//! Generates the wire types with protox, so that building needs no `protoc`.

use std::path::PathBuf;

use prost::Message;

/// The messages that are also served or stored as JSON.
const JSON_MESSAGES: &[&str] = &[
    "Status",
    "JobStatus",
    "StepSeconds",
    "WorkerStatus",
    "WorkerEvent",
    "SweepPoint",
    "Epoch",
    "Usage",
    "DataSummary",
    "CurvePoint",
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=lockstep.proto");
    let descriptors = protox::compile(["lockstep.proto"], ["."])?;
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;

    // Every report is as large as the largest kind, so a greeting must stay small.
    let mut builder = tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .boxed(".lockstep.v1.Hello.machine");
    for message in JSON_MESSAGES {
        let derive = "#[derive(serde::Serialize, serde::Deserialize)]";
        builder = builder.message_attribute(format!(".lockstep.v1.{message}"), derive);
    }
    builder = builder.field_attribute(".lockstep.v1.Epoch.usage", "#[serde(flatten)]");
    Ok(builder.compile_fds(descriptors)?)
}
