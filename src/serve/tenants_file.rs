//! Reads the file that `--tenants` names, whose format docs/tenants.md describes.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use actorlm_actors::check_tenant_name;
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::Settings;
use crate::wire::size::parse_size;
use crate::{DEFAULT_TENANT, TenantPolicy};

const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_TENANTS: usize = 10_000;

pub(super) type KeyHash = [u8; 32];

pub(super) fn hash_key(key: &[u8]) -> KeyHash {
    Sha256::digest(key).into()
}

/// A file whose contents have been checked.
pub(super) struct TenantsFile {
    /// The default tenant is always among them.
    pub policies: BTreeMap<String, TenantPolicy>,
    /// The name of each key's tenant.
    pub keys: HashMap<KeyHash, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(default)]
    tenants: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as [tenants.acme]")]
struct Entry {
    key_sha256: Hashes,
    weight: Option<u32>,
    max_sessions: Option<usize>,
    max_requests: Option<usize>,
    tokens_per_minute: Option<u64>,
    max_stored: Option<Size>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "key_sha256 must be a list of strings")]
enum Hashes {
    One(String),
    Several(Vec<String>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "max_stored must be a size such as \"2GiB\"")]
enum Size {
    Bytes(u64),
    Text(String),
}

fn parse_hash(hex: &str) -> Option<KeyHash> {
    // BLAKE3's hashes have the same length, and its parser takes either case.
    blake3::Hash::from_hex(hex.trim()).ok().map(Into::into)
}

impl Entry {
    fn policy(&self) -> Result<TenantPolicy, String> {
        let mut policy = TenantPolicy::default();
        policy.weight = self.weight.unwrap_or(policy.weight);
        policy.max_sessions = self.max_sessions;
        policy.max_requests = self.max_requests;
        policy.tokens_per_minute = self.tokens_per_minute;
        policy.max_stored_bytes = match &self.max_stored {
            None => None,
            Some(Size::Bytes(bytes)) => Some(*bytes),
            Some(Size::Text(text)) => {
                Some(parse_size(text).map_err(|advice| format!("max_stored: {advice}"))?)
            }
        };
        policy.check().map_err(|cause| cause.to_string())?;
        Ok(policy)
    }
}

impl TenantsFile {
    /// This blocks. No message quotes a line or a hash, as someone may have put a key there by mistake.
    pub fn read(path: &Path, settings: &Settings) -> Result<Self, String> {
        let read = || -> Result<_, Box<dyn std::error::Error>> {
            // Opening a pipe could wait for ever.
            if !path.metadata()?.is_file() {
                return Err("it is not a regular file".into());
            }
            let mut bytes = Vec::new();
            File::open(path)?
                .take(MAX_FILE_BYTES + 1)
                .read_to_end(&mut bytes)?;
            if bytes.len() as u64 > MAX_FILE_BYTES {
                return Err(format!("it is longer than {} MiB", MAX_FILE_BYTES >> 20).into());
            }
            let text = String::from_utf8(bytes)
                .map_err(|_| "it is not UTF-8; save it in that encoding")?;
            Ok(Self::parse(&text, settings)?)
        };
        read().map_err(|cause| format!("{}: {cause}", path.display()))
    }

    fn parse(text: &str, settings: &Settings) -> Result<Self, String> {
        let document: Document = toml::from_str(text).map_err(|cause| {
            let before = &text.as_bytes()[..cause.span().map_or(0, |span| span.start)];
            let line = 1 + before.iter().filter(|byte| **byte == b'\n').count();
            // serde quotes a string that has the wrong type.
            let message = match cause
                .message()
                .split_once("string \"")
                .zip(cause.message().rsplit_once('"'))
            {
                Some(((start, _), (_, end))) => format!("{start}a string{end}"),
                None => cause.message().into(),
            };
            format!(
                "line {line}: {:.300}",
                message.replace(char::is_control, " ")
            )
        })?;
        if !(1..=MAX_TENANTS).contains(&document.tenants.len()) {
            return Err(format!(
                "it has {} tenants; give 1 to {MAX_TENANTS}, each as [tenants.NAME]",
                document.tenants.len()
            ));
        }
        let mut file = Self {
            policies: BTreeMap::from([(DEFAULT_TENANT.into(), TenantPolicy::default())]),
            keys: HashMap::new(),
        };
        file.keys.extend(
            settings
                .api_key
                .iter()
                .map(|key| (hash_key(key.as_bytes()), DEFAULT_TENANT.into())),
        );
        for (name, entry) in document.tenants {
            check_tenant_name(&name).map_err(|cause| cause.to_string())?;
            file.add(&name, entry, settings)
                .map_err(|cause| format!("the tenant {name}: {cause}"))?;
        }
        Ok(file)
    }

    fn add(&mut self, name: &str, entry: Entry, settings: &Settings) -> Result<(), String> {
        self.policies.insert(name.into(), entry.policy()?);
        let hashes = match entry.key_sha256 {
            Hashes::One(hash) => vec![hash],
            Hashes::Several(hashes) => hashes,
        };
        for hex in hashes {
            let hash = parse_hash(&hex).ok_or(
                "each key_sha256 must be 64 hex digits; make one with `printf %s KEY | sha256sum`",
            )?;
            if hash == hash_key(b"") {
                return Err("a key_sha256 is that of an empty key".into());
            } else if settings
                .admin_key
                .as_ref()
                .is_some_and(|key| hash_key(key.as_bytes()) == hash)
            {
                return Err(
                    "one of its keys is the admin key; give admin calls a key of their own".into(),
                );
            } else if let Some(other) = self
                .keys
                .insert(hash, name.into())
                .filter(|other| other != name)
            {
                return Err(format!(
                    "one of its keys is also a key of the tenant {other}"
                ));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of "test".
    const HASH: &str = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08";

    fn parse(text: &str) -> Result<TenantsFile, String> {
        let settings = Settings {
            admin_key: Some("root".into()),
            ..Settings::default()
        };
        TenantsFile::parse(&text.replace("HASH", HASH), &settings)
    }

    #[test]
    fn a_file_is_read_as_editors_save_it() {
        let clean = "[tenants.acme]\nkey_sha256 = [\"HASH\"] # a comment\nweight = 3\nmax_stored = \"2GiB\"\n";
        for text in [
            clean.to_owned(),
            format!("\u{feff}{}", clean.replace('\n', "\r\n")),
            clean.replace("[\"HASH\"]", &format!("'{}'", HASH.to_uppercase())),
            clean.replace("\"2GiB\"", "2_147_483_648"),
        ] {
            let file = parse(&text).unwrap();
            assert_eq!(file.keys[&hash_key(b"test")], "acme");
            let policy = file.policies["acme"];
            assert_eq!(
                (policy.weight, policy.max_stored_bytes, policy.max_sessions),
                (3, Some(2 << 30), None)
            );
        }
    }

    #[test]
    fn a_mistake_is_named_and_no_key_is_quoted() {
        let root: String = hash_key(b"root")
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        let nested = format!("a = {}", "[".repeat(100_000));
        for (text, words) in [
            ("", "0 tenants"),
            ("[tenant.a]", "line 1: unknown field `tenant`"),
            ("[tenants]\na = 'secret'", "line 2: invalid type: a string"),
            ("[tenants.a]\nkey = 'secret'", "line 2: unknown field `key`"),
            ("[tenants.a]\nkey_sha256 = [secret]", "line 2"),
            ("[tenants.a]\nkey_sha256 = ['secret']", "64 hex digits"),
            ("[tenants.a]\nweight = 1", "missing field `key_sha256`"),
            (
                "[tenants.a]\nkey_sha256 = []\nweight = 0",
                "the tenant a: weight is 0",
            ),
            (
                "[tenants.a]\nkey_sha256 = []\nmax_stored = '1,5GiB'",
                "max_stored",
            ),
            ("[tenants.'../a']\nkey_sha256 = []", "the tenant's name"),
            (
                "[tenants.a]\nkey_sha256 = ['HASH']\n[tenants.b]\nkey_sha256 = ['HASH']",
                "also a key of the tenant a",
            ),
            (
                &format!("[tenants.a]\nkey_sha256 = ['{root}']"),
                "the admin key",
            ),
            (&nested, "line 1"),
        ] {
            let refusal = parse(text).err().unwrap();
            assert!(
                refusal.contains(words) && !refusal.contains("secret"),
                "{refusal}"
            );
        }
    }
}
