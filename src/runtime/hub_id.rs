//! The name of a model on the Hugging Face Hub: `OWNER/NAME`, or `OWNER/NAME@REVISION`.

use std::fmt;

const DEFAULT_REVISION: &str = "main";
const MAX_ID_BYTES: usize = 512;

/// Its parts are safe to use in paths and URLs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct HubId<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    /// A branch, a tag, a commit, or a reference such as `refs/pr/3`.
    pub revision: &'a str,
}

impl<'a> HubId<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let is_name = |part: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
            part.starts_with(|c: char| c.is_ascii_alphanumeric()) && part.chars().all(allowed)
        };
        let (repository, revision) = text.split_once('@').unwrap_or((text, DEFAULT_REVISION));
        let (owner, name) = repository.split_once('/')?;
        let is_valid = text.len() <= MAX_ID_BYTES
            && is_name(owner)
            && is_name(name)
            && revision.split('/').all(is_name);
        is_valid.then_some(Self {
            owner,
            name,
            revision,
        })
    }
}

impl fmt::Display for HubId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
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
            "a/b@", "a/b@../x", "a/b@/x", "a/b@x/..", "a/b@x@y", "a@x", "a/b/c",
        ] {
            assert_eq!(HubId::parse(invalid), None, "{invalid}");
        }
    }
}
