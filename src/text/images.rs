//! Images in a prompt. A chat template writes a marker for each, which is replaced by the model's placeholders and delimiters.

use std::sync::Arc;

use actorlm_actors::ImageSpan;
use actorlm_backends::{ImageFile, PromptPart, Vision};
use tokenizers::Tokenizer;

use super::special_tokens::{Rendered, SpecialTokens};
use crate::Error;

pub(super) struct ImageTokens {
    pub vision: Arc<dyn Vision>,
    pub marker: String,
    placeholder: String,
}

impl ImageTokens {
    /// Fails unless the tokens are special ones, which no user's text can become.
    pub fn new(
        vision: Arc<dyn Vision>,
        tokenizer: &Tokenizer,
        special_tokens: &SpecialTokens,
    ) -> Result<Self, String> {
        let spell = |token: u32| {
            let spelling = tokenizer
                .id_to_token(token)
                .filter(|_| special_tokens.is_guarded(token));
            spelling.ok_or_else(|| format!("the model's token {token} for images is no special token in its tokenizer.json; restore that file"))
        };
        let tokens = vision.tokens();
        for &delimiter in &tokens.delimiters {
            spell(delimiter)?;
        }
        Ok(Self {
            marker: spell(tokens.marker)?,
            placeholder: spell(tokens.placeholder)?,
            vision,
        })
    }

    /// The lengths of an image's tiles.
    fn tiles(&self, image: &ImageFile) -> impl Iterator<Item = usize> {
        self.vision
            .prompt(image)
            .into_iter()
            .filter_map(|part| match part {
                PromptPart::Tile(tokens) => Some(tokens),
                _ => None,
            })
    }

    /// The placeholders that an image takes.
    pub fn count(&self, image: &ImageFile) -> usize {
        self.tiles(image).sum()
    }

    /// Replaces each marker that the template wrote by what stands for the next of `images`.
    pub fn expand(
        &self,
        prompt: Rendered,
        images: &[ImageFile],
        tokenizer: &Tokenizer,
        limit: usize,
    ) -> Result<Rendered, Error> {
        let got = images.iter().map(|image| self.count(image)).sum();
        if got > limit {
            return Err(Error::ContextOverflow { got, limit });
        }
        let starts = prompt
            .text
            .match_indices(&self.marker)
            .map(|(start, _)| start);
        let markers = Vec::from_iter(
            starts.filter(|&start| prompt.forged_within(start..start + 1).is_empty()),
        );
        if markers.len() != images.len() {
            return Err(misplaced());
        }
        let mut expanded = Rendered::from(String::new());
        let mut copied = 0;
        for (start, image) in markers.into_iter().zip(images) {
            expanded.append(&prompt, copied..start);
            copied = start + self.marker.len();
            for part in self.vision.prompt(image) {
                expanded.text += &match part {
                    PromptPart::Text(text) => text,
                    PromptPart::Token(token) => {
                        tokenizer.id_to_token(token).expect("it was checked")
                    }
                    PromptPart::Tile(tokens) => self.placeholder.repeat(tokens),
                };
            }
        }
        expanded.append(&prompt, copied..prompt.text.len());
        Ok(expanded)
    }

    /// Finds the tiles of `images` among the tokens of an expanded prompt.
    pub fn spans(&self, tokens: &[u32], images: &[ImageFile]) -> Result<Vec<ImageSpan>, Error> {
        let is_placeholder = |token: &u32| *token == self.vision.tokens().placeholder;
        let mut spans = Vec::new();
        let mut end = 0;
        for image in images {
            let mut first_row = 0;
            for len in self.tiles(image) {
                let start = end
                    + tokens[end..]
                        .iter()
                        .position(is_placeholder)
                        .ok_or_else(misplaced)?;
                end = start
                    + tokens[start..]
                        .iter()
                        .take_while(|token| is_placeholder(token))
                        .count();
                if end - start != len {
                    return Err(misplaced());
                }
                spans.push(ImageSpan {
                    positions: start..end,
                    image: image.clone(),
                    first_row,
                });
                first_row += len;
            }
        }
        Ok(spans)
    }
}

fn misplaced() -> Error {
    Error::Image("the chat template does not show each of the conversation's images once; put them in users' messages".into())
}
