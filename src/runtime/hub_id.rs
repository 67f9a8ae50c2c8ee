//! The name of a model on the Hugging Face Hub: `OWNER/NAME`, then perhaps `:QUANTIZATION` for a GGUF file, then perhaps `@REVISION`.

use std::fmt;

const DEFAULT_REVISION: &str = "main";
/// What llama.cpp takes from a repository of GGUF files, too.
const DEFAULT_QUANTIZATION: &str = "Q4_K_M";
const MAX_ID_BYTES: usize = 512;

/// Its parts are safe to use in paths and URLs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct HubId<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    /// A branch, a tag, a commit, or a reference such as `refs/pr/3`.
    pub revision: &'a str,
    /// Which of the repository's GGUF files is meant, if one is.
    pub quantization: Option<&'a str>,
}

/// Whether this can be one part of a path or a URL.
pub(crate) fn is_name(part: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    part.starts_with(|c: char| c.is_ascii_alphanumeric()) && part.chars().all(allowed)
}

impl<'a> HubId<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        // Ollama names the hub too.
        let text = text.strip_prefix("hf.co/").unwrap_or(text);
        let (repository, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let (owner, name) = repository.split_once('/')?;
        let (name, quantization) = match name.split_once(':') {
            Some((name, quantization)) => (name, Some(quantization)),
            None => (
                name,
                name.to_lowercase()
                    .ends_with("gguf")
                    .then_some(DEFAULT_QUANTIZATION),
            ),
        };
        let is_valid = text.len() <= MAX_ID_BYTES
            && is_name(owner)
            && is_name(name)
            && quantization.is_none_or(is_name)
            && revision.split('/').all(is_name);
        is_valid.then_some(Self {
            owner,
            name,
            revision,
            quantization,
        })
    }
}

impl fmt::Display for HubId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        if let Some(quantization) = self.quantization {
            write!(f, ":{quantization}")?;
        }
        if self.revision != DEFAULT_REVISION {
            write!(f, "@{}", self.revision)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revision_cannot_leave_the_cache() {
        assert_eq!(HubId::parse("a/b@refs/pr/3").unwrap().revision, "refs/pr/3");
        for invalid in [
            "a/b@", "a/b@../x", "a/b@/x", "a/b@x/..", "a/b@x@y", "a@x", "a/b/c", "a/b:", "a/b:../x",
        ] {
            assert_eq!(HubId::parse(invalid), None, "{invalid}");
        }
    }
}
