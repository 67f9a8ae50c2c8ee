//! Compiles the gRPC interface. It needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    #[cfg(feature = "serve")]
    {
        let mut compiler = protox::Compiler::new(["proto"])?;
        compiler.include_source_info(true).open_files([
            "kakeya/v1/runtime.proto",
            "actorlm/v1/sessions.proto",
            "actorlm/v1/admin.proto",
            "actorlm/v1/storage.proto",
            "actorlm/v1/conversations.proto",
            "actorlm/v1/tenants.proto",
        ])?;
        let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
        std::fs::write(
            out.join("descriptors.bin"),
            compiler.encode_file_descriptor_set(),
        )?;
        let as_json = "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]";
        let mut builder = tonic_prost_build::configure().emit_rerun_if_changed(false);
        for name in [
            "Stats",
            "SessionInfo",
            "Policy",
            "LengthLimits",
            "Audit",
            "Event",
        ] {
            builder = builder.message_attribute(format!(".actorlm.v1.{name}"), as_json);
        }
        // These may gain fields without breaking programs that use the generated structs.
        for name in [
            "StorageStats",
            "SnapshotInfo",
            "ListSnapshotsResponse",
            "TenantInfo",
            "TenantPolicy",
            "TenantSession",
            "Usage",
        ] {
            let attributes = format!("{as_json} #[non_exhaustive]");
            builder = builder.message_attribute(format!(".actorlm.v1.{name}"), attributes);
        }
        for name in [
            "ConversationSetup",
            "UndoResponse",
            "GetMessagesResponse",
            "CompactResponse",
            "ScoreResponse",
            "ScoredToken",
            "CreateConversationRequest",
        ] {
            builder = builder.message_attribute(format!(".actorlm.v1.{name}"), "#[non_exhaustive]");
        }
        builder = builder.enum_attribute(".actorlm.v1.ContentPart.content", "#[non_exhaustive]");
        builder.compile_fds(compiler.file_descriptor_set())?;
    }
    Ok(())
}
