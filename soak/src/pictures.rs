//! The pictures that sessions are shown, if the model can see. A seed fixes each.

use std::io::Cursor;

use actorlm::{Error, Image, Message, Runtime, Sampling, Session};
use image::{ImageFormat, Rgb, RgbImage};

const SIZES: [(u32, u32); 4] = [(64, 64), (96, 40), (30, 75), (200, 20)];
pub const QUESTION: &str = "What is in this picture?";

/// The sizes whose prompts take at most half the context, each with that prompt.
#[derive(Default)]
pub struct Pictures(Vec<((u32, u32), Vec<u32>)>);

fn draw((width, height): (u32, u32), seed: u64) -> Image {
    let mut random = fastrand::Rng::with_seed(seed);
    let noise = RgbImage::from_fn(width, height, |_, _| Rgb([(); 3].map(|()| random.u8(..))));
    let mut file = Cursor::new(Vec::new());
    noise
        .write_to(&mut file, ImageFormat::Png)
        .expect("memory takes every write");
    Image::new(file.into_inner()).expect("it is a small PNG")
}

pub fn question(image: Image) -> Message {
    Message::user(QUESTION).with_image(image)
}

/// Gives an empty session the prompt for a picture, and no reply.
pub async fn show(session: &Session, image: Image) -> Result<(), Error> {
    session
        .chat(question(image), Sampling::greedy().max_tokens(1))
        .await
        .map(drop)
}

impl Pictures {
    pub async fn for_model(runtime: &Runtime) -> Result<Self, Error> {
        let mut fitting = Vec::new();
        for size in SIZES.into_iter().filter(|_| runtime.can_see()) {
            let session = runtime.spawn().await?;
            match show(&session, draw(size, 0)).await {
                Ok(()) => fitting.push((size, session.history().await?)),
                Err(Error::ContextOverflow { .. }) => {}
                Err(failure) => return Err(failure),
            }
            session.close().await?;
        }
        fitting.retain(|(_, prompt)| prompt.len() <= runtime.max_context() / 2);
        Ok(Self(fitting))
    }

    /// `None` if there are no pictures.
    pub fn longest_prompt(&self) -> Option<usize> {
        self.0.iter().map(|(_, prompt)| prompt.len()).max()
    }

    /// A picture and its prompt, if there are any.
    pub fn get(&self, seed: u64) -> Option<(Image, &[u32])> {
        let (size, prompt) = &self.0[seed.checked_rem(self.0.len() as u64)? as usize];
        Some((draw(*size, seed), prompt))
    }
}
