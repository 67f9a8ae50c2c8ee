//! Each family's resizing and tiling, with the arithmetic of its image processor in transformers.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;

/// A width and a height, in pixels.
pub(super) type Size = [usize; 2];

/// How an image becomes tiles. A tower sees one tile at a time.
#[derive(Debug, Clone, Copy)]
pub(super) enum Tiling {
    /// Idefics 3: square tiles of the image at `longest_edge`, and then one of the whole.
    Grid {
        side: usize,
        longest_edge: usize,
        splits: bool,
    },
    /// Gemma 3: one square.
    Square { side: usize },
    /// Gemma 4: the largest size of about the image's shape that has up to `max_tokens` squares of `token_side`.
    Budget {
        token_side: usize,
        max_tokens: usize,
    },
}

/// What is done to one image.
pub(super) struct Layout {
    /// It is resized to each of these in turn.
    sizes: Vec<Size>,
    /// The columns and rows of tiles that it is then cut into, if any.
    pub grid: Option<[usize; 2]>,
    /// The size of every tile. The last shows the whole image.
    pub tile: Size,
}

impl Tiling {
    pub fn layout(self, size: Size) -> Layout {
        let whole = |sizes, tile| Layout {
            sizes,
            grid: None,
            tile,
        };
        match self {
            Self::Square { side } => whole(Vec::new(), [side; 2]),
            Self::Budget {
                token_side,
                max_tokens,
            } => whole(Vec::new(), fit_budget(size, token_side, max_tokens)),
            Self::Grid {
                side,
                longest_edge,
                splits,
            } => {
                let scaled = scale_longest(
                    size,
                    |_| longest_edge,
                    |edge| edge.next_multiple_of(2).max(1),
                );
                if !splits {
                    return whole(vec![scaled], [side; 2]);
                }
                let whole_tiles = |edge: usize| edge.max(1).next_multiple_of(side);
                let covering = scale_longest(scaled, whole_tiles, whole_tiles);

                Layout {
                    grid: (covering != [side; 2]).then(|| covering.map(|edge| edge / side)),
                    ..whole(vec![scaled, covering], [side; 2])
                }
            }
        }
    }
}

/// Changes the longer edge, and has the other follow, as `round` rounds it.
fn scale_longest(
    [width, height]: Size,
    new_edge: impl Fn(usize) -> usize,
    round: impl Fn(usize) -> usize,
) -> Size {
    let aspect_ratio = width as f64 / height as f64;
    let round = |edge: f64| round(edge as usize);
    match width >= height {
        true => [
            new_edge(width),
            round(new_edge(width) as f64 / aspect_ratio),
        ],
        false => [
            round(new_edge(height) as f64 * aspect_ratio),
            new_edge(height),
        ],
    }
}

fn fit_budget([width, height]: Size, token_side: usize, max_tokens: usize) -> Size {
    let factor = ((max_tokens * token_side * token_side) as f64 / (width * height) as f64).sqrt();
    let tokens =
        match [width, height].map(|edge| (factor * edge as f64 / token_side as f64) as usize) {
            [_, 0] => [(width / height).clamp(1, max_tokens), 1],
            [0, _] => [1, (height / width).clamp(1, max_tokens)],
            tokens => tokens,
        };
    tokens.map(|count| count * token_side)
}

/// Pillow and PyTorch resize rows and then columns, and round to bytes in between.
fn resize(mut image: RgbImage, [width, height]: Size, filter: FilterType) -> RgbImage {
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    for (width, height) in [
        (width as u32, image.height()),
        (width as u32, height as u32),
    ] {
        if image.dimensions() != (width, height) {
            let mut resized = RgbImage::new(width, height);
            let fits = "an image's buffer has its size";
            let from = TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), &image)
                .expect(fits);
            let mut to = TypedImage::<U8x3>::from_buffer(width, height, &mut resized).expect(fits);
            Resizer::new()
                .resize_typed(&from, &mut to, &options)
                .expect("nothing is cropped");
            image = resized;
        }
    }
    image
}

impl Layout {
    /// The tiles, row by row.
    pub fn cut(&self, image: RgbImage, filter: FilterType) -> Vec<RgbImage> {
        let image = self
            .sizes
            .iter()
            .fold(image, |image, &size| resize(image, size, filter));
        let [columns, rows] = self.grid.unwrap_or_default().map(|count| count as u32);
        let [width, height] = self.tile.map(|edge| edge as u32);
        // The image crate's own cropping copies pixel by pixel, which takes as long as resizing.
        let crop = |index: u32| {
            let lines = image
                .chunks_exact(3 * image.width() as usize)
                .skip((index / columns * height) as usize);
            let left = 3 * (index % columns * width) as usize;
            let parts = Vec::from_iter(
                lines
                    .take(height as usize)
                    .map(|line| &line[left..][..3 * width as usize]),
            );
            RgbImage::from_raw(width, height, parts.concat()).expect("it has a tile's size")
        };
        let mut tiles = Vec::from_iter((0..columns * rows).map(crop));
        tiles.push(resize(image, self.tile, filter));
        tiles
    }
}

/// A tile as rows of a tower's input.
pub(super) struct Patches {
    /// `[rows, columns, side, side, channels]`
    pub values: Vec<f32>,
    pub columns: usize,
    pub rows: usize,
}

impl Patches {
    /// `levels` has what each channel's bytes stand for.
    pub fn new(tile: &RgbImage, side: usize, levels: &[[f32; 256]; 3]) -> Self {
        let width = tile.width() as usize;
        let columns = width / side;
        let rows = tile.height() as usize / side;
        let pixels = tile.as_raw().as_chunks::<3>().0;
        let mut values = vec![[0.0; 3]; rows * columns * side * side];
        for (patch, lines) in values.chunks_exact_mut(side * side).enumerate() {
            let corner = (patch / columns * width + patch % columns) * side;
            for (line, from) in lines
                .chunks_exact_mut(side)
                .zip(pixels[corner..].chunks(width))
            {
                for (value, &[red, green, blue]) in line.iter_mut().zip(from) {
                    *value = [
                        levels[0][usize::from(red)],
                        levels[1][usize::from(green)],
                        levels[2][usize::from(blue)],
                    ];
                }
            }
        }
        Self {
            values: values.into_flattened(),
            columns,
            rows,
        }
    }

    pub fn count(&self) -> usize {
        self.rows * self.columns
    }
}
