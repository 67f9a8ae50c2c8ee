//! Hashes this crate's sources and compiler. Saved KV is reused only by a build with the same hash.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if !path.is_dir() {
        (path, fs::read(path)?).hash(hasher);
        return Ok(());
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    entries
        .iter()
        .try_for_each(|entry| hash_tree(entry, hasher))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut hasher = DefaultHasher::new();
    hash_tree(Path::new("src"), &mut hasher)?;
    let compiler = Command::new(env::var("RUSTC")?).arg("--version").output()?;
    (compiler.stdout, env::var("TARGET")?).hash(&mut hasher);
    println!("cargo::rustc-env=ACTORLM_BUILD={:016x}", hasher.finish());
    println!("cargo::rerun-if-changed=src");
    Ok(())
}
