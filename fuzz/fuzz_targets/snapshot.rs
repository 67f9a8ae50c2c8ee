//! Loads the input as a snapshot. Chance never gets past a checksum, so it is also loaded with that mended.

#![no_main]

use serde_json::Value;

fn with_checksum(bytes: &[u8]) -> Option<Vec<u8>> {
    let (len, rest) = bytes.split_first_chunk()?;
    let (header, data) = rest.split_at_checked(u64::from_le_bytes(*len) as usize)?;
    let mut header: Value = serde_json::from_slice(header).ok()?;
    let mut hasher = blake3::Hasher::new();
    for name in ["state", "tokens"] {
        let [start, end]: [usize; 2] =
            serde_json::from_value(header.get(name)?.get("data_offsets")?.clone()).ok()?;
        let part = data.get(start..end)?;
        hasher
            .update(&(part.len() as u64).to_le_bytes())
            .update(part);
    }
    *header.pointer_mut("/__metadata__/checksum")? = hasher.finalize().to_string().into();
    let header = header.to_string();
    Some(
        [
            &(header.len() as u64).to_le_bytes(),
            header.as_bytes(),
            data,
        ]
        .concat(),
    )
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for bytes in [bytes].into_iter().chain(with_checksum(bytes).as_deref()) {
        actorlm_fuzz::with_runtime(async |runtime| {
            let session = runtime.load(actorlm_fuzz::write("session", bytes)).await?;
            let _ = session.rewind(1).await;
            session.close().await
        });
    }
});
