//! Parses the header of one GGUF file: its metadata and its list of tensors.
//!
//! No count in the file is trusted. Nothing is allocated ahead of the bytes that fill it, and the limits here bound
//! the memory of a header at about 300 MiB.

use serde_json::{Map, Value};

pub(super) const MAGIC: &[u8; 4] = b"GGUF";
pub(super) const MAX_HEADER_BYTES: usize = 64 << 20;
/// Of all keys and array items together. Gemma 4's tokenizer has 1.3 million.
const MAX_VALUES: u64 = 2_000_000;
const MAX_KEYS: u64 = 1 << 14;
pub(super) const MAX_TENSORS: u64 = 1 << 16;
const MAX_DIMENSIONS: u32 = 4;
const MAX_NAME_BYTES: usize = 256;
const DEFAULT_ALIGNMENT: u64 = 32;
const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub(super) struct Header {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<TensorInfo>,
}

pub(super) struct TensorInfo {
    pub name: String,
    /// The columns come last, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub type_id: u32,
    /// From the start of the file.
    pub offset: u64,
}

struct Reader<'a> {
    rest: &'a [u8],
    /// Whether the file goes on after `rest`.
    is_cut_by_limit: bool,
    values_left: u64,
}

impl<'a> Reader<'a> {
    fn bytes(&mut self, len: u64) -> Result<&'a [u8], String> {
        let len = usize::try_from(len).unwrap_or(usize::MAX);
        self.rest
            .split_off(..len)
            .ok_or_else(|| match self.is_cut_by_limit {
                true => format!(
                    "its header is damaged, or longer than the limit of {} MiB",
                    MAX_HEADER_BYTES >> 20
                ),
                false => "it is truncated or damaged, as its header runs past its end".into(),
            })
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        Ok(self
            .bytes(N as u64)?
            .try_into()
            .expect("it has that length"))
    }

    fn u32(&mut self) -> Result<u32, String> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, String> {
        self.array().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str, limit: u64) -> Result<u64, String> {
        match self.u64()? {
            count if count > limit => Err(format!(
                "its header claims {count} {what}, and the limit is {limit}"
            )),
            count => Ok(count),
        }
    }

    fn string(&mut self) -> Result<String, String> {
        let len = self.u64()?;
        Ok(String::from_utf8_lossy(self.bytes(len)?).into_owned())
    }

    /// A key or a tensor's name, which messages may show.
    fn name(&mut self) -> Result<String, String> {
        match self.string()? {
            name if name.len() > MAX_NAME_BYTES => Err(format!(
                "its header has a name of more than {MAX_NAME_BYTES} bytes"
            )),
            name => Ok(name),
        }
    }

    fn scalar(&mut self, type_id: u32) -> Result<Value, String> {
        Ok(match type_id {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => f32::from_le_bytes(self.array()?).into(),
            7 => (self.array()? != [0]).into(),
            STRING => self.string()?.into(),
            ARRAY => return Err("its header has an array of arrays, which no model needs".into()),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => f64::from_le_bytes(self.array()?).into(),
            other => {
                return Err(format!(
                    "its header has a value of the unknown type {other}"
                ));
            }
        })
    }

    fn value(&mut self) -> Result<Value, String> {
        let type_id = self.u32()?;
        if type_id != ARRAY {
            return self.scalar(type_id);
        }
        let item_type = self.u32()?;
        let len = self.count("more items of metadata", self.values_left)?;
        self.values_left -= len;
        (0..len).map(|_| self.scalar(item_type)).collect()
    }

    fn tensor(&mut self) -> Result<TensorInfo, String> {
        let name = self.name()?;
        let dimensions = self.u32()?;
        if !(1..=MAX_DIMENSIONS).contains(&dimensions) {
            return Err(format!("its tensor {name:?} has {dimensions} dimensions"));
        }
        let mut shape = Vec::new();
        for _ in 0..dimensions {
            shape.insert(0, usize::try_from(self.u64()?).unwrap_or(usize::MAX));
        }
        Ok(TensorInfo {
            name,
            shape,
            type_id: self.u32()?,
            offset: self.u64()?,
        })
    }
}

impl Header {
    /// `file` is the whole file. An error is a clause about it.
    pub fn parse(file: &[u8]) -> Result<Self, String> {
        let head = &file[..file.len().min(MAX_HEADER_BYTES)];
        let Some(rest) = head.strip_prefix(MAGIC) else {
            return Err(match head.starts_with(b"version https://git-lfs") {
                true => "it is a Git LFS pointer, not the GGUF file itself".into(),
                false => "it is not a GGUF file".into(),
            });
        };
        let mut reader = Reader {
            rest,
            is_cut_by_limit: head.len() < file.len(),
            values_left: MAX_VALUES,
        };
        match reader.u32()? {
            2 | 3 => {}
            version if version.swap_bytes() <= 3 => {
                return Err("it is big-endian, and only little-endian GGUF is read".into());
            }
            version => {
                return Err(format!(
                    "it is GGUF version {version}, and only 2 and 3 are read"
                ));
            }
        }
        let tensor_count = reader.count("tensors", MAX_TENSORS)?;
        let mut metadata = Map::new();
        for _ in 0..reader.count("keys", MAX_KEYS)? {
            let key = reader.name()?;
            match reader.value()? {
                Value::Null => return Err(format!("its {key:?} is not a finite number")),
                value => metadata.insert(key, value),
            };
        }
        let tensors = (0..tensor_count).map(|_| reader.tensor());
        let mut tensors = tensors.collect::<Result<Vec<_>, _>>()?;

        let alignment = metadata
            .get("general.alignment")
            .map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
        let alignment = alignment
            .filter(|bytes| bytes.is_power_of_two())
            .ok_or("its general.alignment is no power of two")?;
        let data_start = ((head.len() - reader.rest.len()) as u64).next_multiple_of(alignment);
        for tensor in &mut tensors {
            tensor.offset = tensor.offset.saturating_add(data_start);
        }
        Ok(Self { metadata, tensors })
    }
}
