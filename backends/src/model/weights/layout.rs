//! How the matrices and vectors of a program are made of a checkpoint's tensors.

use super::WeightFormat;

/// A weight matrix `[rows, cols]`, stacked from tensors of the checkpoint.
#[derive(Debug, Clone)]
pub(crate) struct Matrix {
    pub cols: usize,
    pub parts: Vec<MatrixPart>,
    pub format: WeightFormat,
    /// Quantisation at load time leaves each weight at least this many bits.
    pub min_bits: usize,
    /// If a linear's matrix is held in sections of different formats, the index of the next among the program's matrices.
    pub next_section: Option<usize>,
}

/// Some rows of a [`Matrix`], ordered so that what an epilogue combines lies side by side.
#[derive(Debug, Clone)]
pub(crate) struct MatrixPart {
    /// The rows of several tensors are interleaved.
    pub names: Vec<String>,
    /// The shape of each tensor, without its columns.
    pub shape: Vec<usize>,
    pub pairing: Option<Pairing>,
    /// If the tensors are wider than the matrix, which of their columns it has. Such a matrix is held in bf16.
    pub columns: Option<Columns>,
    /// If the tensors have twice as many rows as `shape` says, which of them it has.
    pub half: Option<HalfRows>,
}

/// Every second run of a tensor's rows.
#[derive(Debug, Clone, Copy)]
pub(crate) struct HalfRows {
    pub run: usize,
    /// 0 or 1.
    pub first_run: usize,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Columns {
    pub first: usize,
    pub total: usize,
}

/// Makes neighbours of the rows that a checkpoint keeps half a run apart: gates and their ups, or the two
/// dimensions that RoPE turns together. Queries and keys are reordered alike, which leaves their dot products as they were.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Pairing {
    pub run: usize,
    /// So many rows at the start of each run are paired, and the rest stay in place.
    pub paired: usize,
    /// Rows from this one on stay in place too.
    pub end: usize,
}

impl Pairing {
    /// Interleaves the two halves of each run.
    pub fn halves(run: usize) -> Self {
        Self {
            run,
            paired: run,
            end: usize::MAX,
        }
    }
}

/// Where the row at `index` goes.
pub(in crate::model) fn pair_up(index: usize, pairing: Option<Pairing>) -> usize {
    match pairing {
        Some(Pairing { run, paired, end }) if index < end && index % run < paired => {
            let within = index % run;
            let half = paired / 2;
            index - within + within % half * 2 + within / half
        }
        _ => index,
    }
}

impl MatrixPart {
    pub fn new(names: impl Into<Vec<String>>, shape: impl Into<Vec<usize>>) -> Self {
        Self {
            names: names.into(),
            shape: shape.into(),
            pairing: None,
            columns: None,
            half: None,
        }
    }

    /// Interleaves the two halves of each run of so many rows.
    pub fn paired(self, run: usize) -> Self {
        Self {
            pairing: Some(Pairing::halves(run)),
            ..self
        }
    }

    pub fn tensor_shape(&self, cols: usize) -> Vec<usize> {
        let mut shape = self.shape.clone();
        if self.half.is_some() {
            shape[0] *= 2;
        }
        shape.push(self.columns.map_or(cols, |columns| columns.total));
        shape
    }

    /// Which of a tensor's rows is the `row`th that this part takes.
    pub fn stored_row(&self, row: usize) -> usize {
        self.half.map_or(row, |half| {
            row + (row / half.run + half.first_run) * half.run
        })
    }

    pub fn rows_per_tensor(&self) -> usize {
        self.shape.iter().product()
    }

    /// Where `row` of the `tensor`th tensor goes within this part.
    pub fn row_index(&self, tensor: usize, row: usize) -> usize {
        pair_up(row, self.pairing) * self.names.len() + tensor
    }
}

/// Loaded matrices are padded with zero rows to a multiple of this, so tiles are always whole.
pub(crate) const ROW_MULTIPLE: usize = 64;

pub(crate) fn padded(rows: usize) -> usize {
    rows.next_multiple_of(ROW_MULTIPLE)
}

impl Matrix {
    pub fn rows(&self) -> usize {
        self.parts
            .iter()
            .map(|part| part.names.len() * part.rows_per_tensor())
            .sum()
    }

    pub fn padded_rows(&self) -> usize {
        padded(self.rows())
    }

    /// The 32-bit words of one loaded row.
    pub fn row_words(&self) -> usize {
        self.format.row_words(self.cols)
    }
}

/// One tensor's share of a vector, which is loaded as `(stored + offset) * scale` in f32.
#[derive(Debug, Clone)]
pub(crate) struct VectorPart {
    pub name: String,
    /// A second tensor of the same shape, if the values of two are interleaved.
    pub odd_name: Option<String>,
    pub len: usize,
    /// The tensor's shape without its last dimension.
    pub leading: Vec<usize>,
    /// Whether the tensor holds the logarithms of the values.
    pub is_logarithmic: bool,
    /// Whether random values for it should lie around 0. If not, they lie around 1.
    pub is_bias: bool,
    pub offset: f32,
    pub scale: f32,
    pub pairing: Option<Pairing>,
}

impl VectorPart {
    pub fn new(name: String, len: usize) -> Self {
        Self {
            name,
            len,
            leading: Vec::new(),
            is_logarithmic: false,
            is_bias: false,
            odd_name: None,
            offset: 0.0,
            scale: 1.0,
            pairing: None,
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        [self.name.as_str()]
            .into_iter()
            .chain(self.odd_name.as_deref())
    }

    /// The shape of each of its tensors.
    pub fn shape(&self) -> Vec<usize> {
        [
            &self.leading[..],
            &[self.len / self.names().count() / self.leading.iter().product::<usize>()],
        ]
        .concat()
    }
}
