//! The snapshot file, whose format docs/sessions.md describes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use actorlm_actors::{ImageSpan, SavedKv};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};
use serde::{Deserialize, Serialize};

use super::images::{FileRecord, ImageTable, SpanRecord, pack};
use super::model_change::Origin;
use super::records::ConversationRecord;
use super::state::SessionContents;
use super::{problem, replace, token_bytes, tokens_of};
use crate::chat::conversation::Conversation;
use crate::session::data::MAX_IMAGE_BYTES;
use crate::{Error, Runtime};

const FORMAT: &str = "actorlm-session";
const VERSION: u32 = 2;
/// A session without images is still written as this, so that older builds can load it.
const VERSION_WITHOUT_IMAGES: u32 = 1;
/// A snapshot's header names four tensors. A model's is far longer.
const MAX_HEADER_BYTES: u64 = 4096;
const MAX_STATE_BYTES: usize = 1 << 28;
/// No model has a longer context.
const MAX_TOKENS: usize = 1 << 24;
const FOREIGN: &str = "it is not an actorlm session; give a file that `save` wrote";

pub(crate) struct Snapshot {
    pub conversation: Conversation,
    pub tokens: Vec<u32>,
    pub images: Vec<ImageSpan>,
    pub kv: Option<SavedKv>,
}

/// The JSON in the tensor `state`.
#[derive(Serialize, Deserialize)]
struct State<'a> {
    #[serde(flatten)]
    origin: Origin,
    conversation: ConversationRecord<'a>,
    kv: Option<KvState>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    image_spans: Vec<SpanRecord>,
    /// The files in the tensor `images`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    images: Vec<FileRecord>,
}

#[derive(Serialize, Deserialize)]
struct KvState {
    format: String,
    tokens: usize,
    checksum: String,
}

fn checksum(parts: &[&[u8]]) -> String {
    super::checksum(parts).to_hex().to_string()
}

impl From<SessionContents> for Snapshot {
    fn from(
        SessionContents {
            conversation,
            tokens,
            images,
        }: SessionContents,
    ) -> Self {
        Self {
            conversation,
            tokens,
            images,
            kv: None,
        }
    }
}

impl Snapshot {
    /// Replaces the file at `path` in one step, or leaves it as it was.
    pub fn write(self, path: &Path, origin: Origin, kv_format: &str) -> Result<(), Error> {
        let kv = self.kv.as_ref().map(|kv| KvState {
            format: kv_format.into(),
            tokens: kv.tokens,
            checksum: checksum(&[&kv.bytes]),
        });
        let of_history = self.images.iter().map(|span| &span.image);
        let (images, image_bytes) = pack(
            self.conversation.images().chain(of_history),
            std::iter::empty(),
        );
        let version = if images.is_empty() {
            VERSION_WITHOUT_IMAGES
        } else {
            VERSION
        };
        let state = State {
            image_spans: self.images.iter().map(Into::into).collect(),
            images,
            origin,
            conversation: (&self.conversation).into(),
            kv,
        };
        let state = serde_json::to_vec(&state).expect("its keys are strings");
        if state.len() > MAX_STATE_BYTES {
            return Err(problem(
                path,
                "the conversation is longer than 256 MiB; rewind it",
            ));
        }
        let tokens = token_bytes(&self.tokens);
        let metadata = [
            ("format", FORMAT.into()),
            ("version", version.to_string()),
            ("checksum", checksum(&[&state, &tokens])),
        ];
        let metadata = metadata.map(|(key, value)| (key.to_owned(), value));
        let mut tensors = vec![
            ("state", Dtype::U8, &state),
            ("tokens", Dtype::U32, &tokens),
        ];
        tensors.extend((version == VERSION).then_some(("images", Dtype::U8, &image_bytes)));
        tensors.extend(self.kv.as_ref().map(|kv| ("kv", Dtype::U8, &kv.bytes)));
        let views = tensors.into_iter().map(|(name, dtype, bytes)| {
            let view = TensorView::new(dtype, vec![bytes.len() * 8 / dtype.bitsize()], bytes);
            (name, view.expect("the shape is that of the bytes"))
        });
        let write = |temporary: &Path| {
            safetensors::serialize_to_file(views, Some(HashMap::from(metadata)), temporary)
        };
        replace(path, |temporary| write(temporary).map_err(io::Error::other)).map_err(|cause| {
            problem(
                path,
                format!(
                    "cannot save: {cause}; check that its folder exists, is writable and has room"
                ),
            )
        })
    }

    /// Reads only as much as `runtime` could use, so a wrong or huge file is refused quickly.
    pub fn read(path: &Path, runtime: &Runtime, migrates: bool) -> Result<Self, Error> {
        let mut file = Opened::new(path)?;
        let token_count = file.len_of("tokens") / size_of::<u32>();
        if !migrates || token_count > MAX_TOKENS {
            runtime.engine.check_len(token_count)?;
        }
        let (origin, contents, kv) = file.contents()?;
        if origin.model != *runtime.fingerprint {
            if !migrates {
                return Err(problem(
                    path,
                    "it was saved with another model; load it with that one, or ask for it to be migrated",
                ));
            }
            runtime.check_size(&contents.conversation)?;
            let moved = runtime.destination().adopt(contents, &origin);
            let moved = moved
                .map_err(|cause| problem(path, format!("it cannot move to this model: {cause}")))?;
            runtime.engine.check_len(moved.tokens.len())?;
            return Ok(moved.into());
        }
        runtime.engine.check_len(token_count)?;
        let kv = match kv {
            Some(kv) if kv.tokens >= contents.tokens.len() => {
                return Err(damaged(path, "it has more KV than tokens"));
            }
            Some(kv) if kv.format == runtime.engine.kv_format() => {
                let size = runtime.engine.saved_kv_bytes(kv.tokens);
                let bytes = file.tensor("kv", size)?;
                if bytes.len() != size || checksum(&[&bytes]) != kv.checksum {
                    return Err(damaged(path, "the checksum of its KV does not match"));
                }
                Some(SavedKv {
                    tokens: kv.tokens,
                    bytes,
                })
            }
            Some(kv) => {
                tracing::info!(
                    ?path,
                    saved_by = kv.format,
                    "the saved KV does not suit this runtime, and will be recomputed"
                );
                None
            }
            None => None,
        };
        Ok(Self {
            kv,
            ..contents.into()
        })
    }
}

/// Checks a file's checksums, whatever its model.
#[cfg(feature = "state")]
pub(super) fn verify(path: &Path) -> Result<(), Error> {
    let mut file = Opened::new(path)?;
    match file.contents()?.2 {
        Some(kv) if checksum(&[&file.tensor("kv", usize::MAX)?]) != kv.checksum => {
            Err(damaged(path, "the checksum of its KV does not match"))
        }
        _ => Ok(()),
    }
}

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    problem(
        path,
        format!("the file is damaged: {cause}; restore it from a copy"),
    )
}

/// A file that has a snapshot's header, a known version and the right length.
struct Opened<'a> {
    path: &'a Path,
    file: File,
    header: Metadata,
    data_start: u64,
}

impl<'a> Opened<'a> {
    fn new(path: &'a Path) -> Result<Self, Error> {
        let unreadable = |cause: io::Error| match cause.kind() {
            io::ErrorKind::UnexpectedEof => damaged(path, "it is cut short"),
            _ => problem(path, format!("cannot load: {cause}; check the path")),
        };
        let mut file = File::open(path).map_err(unreadable)?;
        let mut len = [0; 8];
        file.read_exact(&mut len).map_err(unreadable)?;
        let len = Some(u64::from_le_bytes(len)).filter(|len| *len <= MAX_HEADER_BYTES);
        let mut header = vec![0; len.ok_or_else(|| problem(path, FOREIGN))? as usize];
        file.read_exact(&mut header).map_err(unreadable)?;
        let data_start = 8 + header.len() as u64;
        let file_len = file.metadata().map_err(unreadable)?.len();
        let header = serde_json::from_slice(&header).map_err(|cause| damaged(path, cause))?;

        let opened = Self {
            path,
            file,
            header,
            data_start,
        };
        if opened.field("format").is_none_or(|format| format != FORMAT) {
            return Err(problem(path, FOREIGN));
        }
        match opened
            .field("version")
            .and_then(|version| version.parse().ok())
        {
            Some(VERSION_WITHOUT_IMAGES..=VERSION) => {}
            None | Some(0) => return Err(damaged(path, "it has no version")),
            Some(newer) => {
                return Err(problem(
                    path,
                    format!(
                        "it has format version {newer}, and this actorlm reads up to {VERSION}; upgrade actorlm"
                    ),
                ));
            }
        }
        match data_start.saturating_add(opened.header.data_len() as u64) {
            len if len == file_len => Ok(opened),
            len if len > file_len => Err(damaged(
                path,
                format!("it is cut short, at {file_len} of {len} bytes"),
            )),
            _ => Err(damaged(path, "it has bytes past its end")),
        }
    }

    fn contents(&mut self) -> Result<(Origin, SessionContents, Option<KvState>), Error> {
        let path = self.path;
        let state = self.tensor("state", MAX_STATE_BYTES)?;
        let tokens = self.tensor("tokens", MAX_TOKENS * size_of::<u32>())?;
        if self.field("checksum") != Some(&checksum(&[&state, &tokens])) {
            return Err(damaged(path, "its checksum does not match"));
        }
        let state: State<'_> =
            serde_json::from_slice(&state).map_err(|cause| damaged(path, cause))?;
        // The history may have other images than the conversation.
        let image_bytes = match state.images.is_empty() {
            true => Vec::new(),
            false => self.tensor("images", 2 * MAX_IMAGE_BYTES)?,
        };
        let read = || -> Result<_, String> {
            let mut table = ImageTable::default();
            table.unpack(&state.images, &image_bytes)?;
            Ok(SessionContents {
                conversation: state.conversation.read(&table)?,
                tokens: tokens_of(&tokens).ok_or("its tokens are cut short")?,
                images: table.spans(state.image_spans)?,
            })
        };
        Ok((
            state.origin,
            read().map_err(|cause| damaged(path, cause))?,
            state.kv,
        ))
    }

    fn field(&self, name: &str) -> Option<&String> {
        self.header.metadata().as_ref()?.get(name)
    }

    fn len_of(&self, name: &str) -> usize {
        self.header
            .info(name)
            .map_or(0, |info| info.data_offsets.1 - info.data_offsets.0)
    }

    fn tensor(&mut self, name: &str, max_bytes: usize) -> Result<Vec<u8>, Error> {
        let info = self
            .header
            .info(name)
            .filter(|_| self.len_of(name) <= max_bytes);
        let start = info
            .ok_or_else(|| damaged(self.path, format!("its {name} is missing or too long")))?
            .data_offsets
            .0;
        let mut bytes = vec![0; self.len_of(name)];
        let sought = self
            .file
            .seek(SeekFrom::Start(self.data_start + start as u64));
        sought
            .and_then(|_| self.file.read_exact(&mut bytes))
            .map_err(|cause| damaged(self.path, cause))?;
        Ok(bytes)
    }
}
