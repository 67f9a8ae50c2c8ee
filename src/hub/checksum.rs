//! Checks a download against its ETag. On the hub, that is the SHA-256 of a large file, and git's id of a small one.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

const BUFFER_BYTES: usize = 1 << 20;

/// Whether the file has the contents that `etag` names. An ETag of any other form says nothing, and matches.
pub(super) fn matches_etag(path: &Path, etag: &str) -> io::Result<bool> {
    let file = File::open(path)?;
    let is_hex = etag.bytes().all(|byte| byte.is_ascii_hexdigit());
    let mut hasher = match etag.len() {
        64 if is_hex => Context::new(&SHA256),
        40 if is_hex => {
            let mut hasher = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
            hasher.update(format!("blob {}\0", file.metadata()?.len()).as_bytes());
            hasher
        }
        _ => return Ok(true),
    };
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, file);
    while let chunk @ [_, ..] = reader.fill_buf()? {
        hasher.update(chunk);
        let len = chunk.len();
        reader.consume(len);
    }
    let digest = hasher.finish();
    let hex = String::from_iter(digest.as_ref().iter().map(|byte| format!("{byte:02x}")));
    Ok(hex.eq_ignore_ascii_case(etag))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_sha256sum_and_git_hash_object() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for etag in [
            "2cf24dba5fb0a30e26e83b2ac5b9e29e1b161e5c1fa7425e73043362938b9824",
            "b6fc4c620b67d95f953a5c1c1230aaab5db5a1b0",
        ] {
            std::fs::write(&file, "hello").unwrap();
            assert!(matches_etag(file.path(), etag).unwrap());
            std::fs::write(&file, "jello").unwrap();
            assert!(!matches_etag(file.path(), etag).unwrap());
        }
    }
}
