//! Images as snapshots and the state folder store them. Each file is stored once, beside the JSON, which names it by its hash.

use std::collections::{HashMap, HashSet};

use actorlm_actors::ImageSpan;
use actorlm_backends::ImageFile;
use serde::{Deserialize, Serialize};

/// Describes the next file among the bytes.
#[derive(Serialize, Deserialize)]
pub(super) struct FileRecord {
    bytes: usize,
    width: u32,
    height: u32,
}

/// One tile in a history.
#[derive(Serialize, Deserialize)]
pub(super) struct SpanRecord {
    image: String,
    start: usize,
    end: usize,
    first_row: usize,
}

pub(super) fn name_of(image: &ImageFile) -> String {
    blake3::Hash::from(*image.hash()).to_hex().to_string()
}

/// The records and the bytes of `images`, each once, without those that have been `stored` already.
pub(super) fn pack<'a>(
    images: impl Iterator<Item = &'a ImageFile>,
    stored: impl Iterator<Item = &'a ImageFile>,
) -> (Vec<FileRecord>, Vec<u8>) {
    let mut images = images.peekable();
    let mut records = Vec::new();
    let mut bytes = Vec::new();
    if images.peek().is_some() {
        let mut packed = HashSet::<_>::from_iter(stored.map(ImageFile::hash));
        for image in images.filter(|image| packed.insert(image.hash())) {
            let [width, height] = image.size();
            records.push(FileRecord {
                bytes: image.bytes().len(),
                width,
                height,
            });
            bytes.extend_from_slice(image.bytes());
        }
    }
    (records, bytes)
}

impl From<&ImageSpan> for SpanRecord {
    fn from(span: &ImageSpan) -> Self {
        Self {
            image: name_of(&span.image),
            start: span.positions.start,
            end: span.positions.end,
            first_row: span.first_row,
        }
    }
}

/// The files that have been read so far, by their names.
#[derive(Default)]
pub(super) struct ImageTable(HashMap<String, ImageFile>);

impl ImageTable {
    /// Adds the files at the start of `bytes`, and returns how many bytes they took.
    pub fn unpack(&mut self, records: &[FileRecord], bytes: &[u8]) -> Result<usize, String> {
        let mut rest = bytes;
        for record in records {
            let file = rest
                .split_off(..record.bytes)
                .ok_or("an image is cut short")?;
            let image = ImageFile::with_size(file.into(), [record.width, record.height])?;
            self.0.insert(name_of(&image), image);
        }
        Ok(bytes.len() - rest.len())
    }

    /// A file that has been damaged has another hash, and so is not found.
    pub fn get(&self, name: &str) -> Result<ImageFile, String> {
        self.0
            .get(name)
            .cloned()
            .ok_or_else(|| "an image fails its checksum".into())
    }

    pub fn spans(&self, records: Vec<SpanRecord>) -> Result<Vec<ImageSpan>, String> {
        let span = |record: SpanRecord| {
            Ok(ImageSpan {
                image: self.get(&record.image)?,
                positions: record.start..record.end,
                first_row: record.first_row,
            })
        };
        records.into_iter().map(span).collect()
    }
}
