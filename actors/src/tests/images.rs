//! Images on the simulator, whose tower spells out which row of which image it is given.
//!
//! In the history that a test expects, a row of an image is a number of its own, above every token.

use std::sync::atomic::{AtomicUsize, Ordering};

use actorlm_backends::{
    Embeddings, EncodeError, ImageFile, ImageInput, ImagePrompt, ImageRows, Pacer, PromptPart,
    Vision,
};

use super::*;

const FIRST_ROW_ID: u32 = 1 << 16;
/// It is an ordinary token too, so only the spans can tell an image from text.
const PLACEHOLDER: u32 = 9;
/// The longest tile is longer than a step's prompt tokens.
const TILE_ROWS: [u32; 2] = [30, 7];
/// This image cannot be decoded.
const DAMAGED: u8 = 255;

fn row_id(image: u8, row: u32) -> u32 {
    FIRST_ROW_ID + (u32::from(image) << 8) + row
}

pub fn is_row(id: u32) -> bool {
    id >= FIRST_ROW_ID
}

/// The number that the simulator computes with at a position of a tile.
pub fn read_row(tile: &ImageRows, position: usize) -> u32 {
    let values = tile.at(position);
    row_id(values[0].to_f32() as u8, values[1].to_f32() as u32)
}

/// An image's two tiles, each with a token after it.
pub fn shown(image: u8) -> Vec<u32> {
    let [first, second] = TILE_ROWS;
    let tile = |rows: std::ops::Range<u32>| rows.map(|row| row_id(image, row)).chain([10]);
    tile(0..first).chain(tile(first..first + second)).collect()
}

/// The tokens and spans that the runtime holds for a history.
pub fn split(history: &[u32]) -> (Vec<u32>, Vec<ImageSpan>) {
    let mut spans = Vec::new();
    let mut start = 0;
    for run in history.chunk_by(|a, b| is_row(*a) && is_row(*b)) {
        if is_row(run[0]) {
            let [row, image, ..] = run[0].to_le_bytes();
            spans.push(ImageSpan {
                positions: start..start + run.len(),
                image: ImageFile::with_size(vec![b'G', b'I', b'F', b'8', image], [1, 1]).unwrap(),
                first_row: row.into(),
            });
        }
        start += run.len();
    }
    let token = |id: &u32| if is_row(*id) { PLACEHOLDER } else { *id };
    (history.iter().map(token).collect(), spans)
}

#[derive(Default)]
struct Tower {
    tokens: ImagePrompt,
    /// How many more images it may begin.
    allowance: Arc<AtomicUsize>,
}

impl Vision for Tower {
    fn tokens(&self) -> &ImagePrompt {
        &self.tokens
    }

    fn prompt(&self, _: &ImageFile) -> Vec<PromptPart> {
        unreachable!("the actors are given their prompts")
    }

    fn encode(&self, image: &ImageFile, pacer: &dyn Pacer) -> Result<Embeddings, EncodeError> {
        let take = |left: usize| left.checked_sub(1);
        while self
            .allowance
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, take)
            .is_err()
            && !pacer.is_cancelled()
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        if pacer.is_cancelled() {
            return Err(EncodeError::Cancelled);
        }
        let image = image.bytes()[4];
        if image == DAMAGED {
            return Err(EncodeError::Damaged("as asked".into()));
        }
        let rows = (0..TILE_ROWS.iter().sum()).flat_map(|row: u32| [image.into(), row as f32]);
        Ok(Embeddings::new(2, &Vec::from_iter(rows)))
    }

    fn unload(&self) {}
}

pub fn tower() -> Arc<dyn Vision> {
    Arc::new(Tower {
        allowance: Arc::new(usize::MAX.into()),
        ..Tower::default()
    })
}

/// With `has_blocks`, the rows of a tile attend to each other, so no step may end among them.
pub fn with_images(mut capacity: Capacity, has_blocks: bool) -> Capacity {
    let block_tokens = if has_blocks { TILE_ROWS[0] as usize } else { 0 };
    for workspace in &mut capacity.workspaces {
        workspace.prefill_tokens += block_tokens;
    }
    capacity.image_input = Some(ImageInput {
        width: 2,
        token: PLACEHOLDER,
        block_tokens,
        tower_bytes: 0,
        digest: 0,
    });
    capacity
}

impl Tracked {
    /// Replaces the history, and asks for a reply.
    async fn show(&mut self, history: Vec<u32>, max_tokens: usize) -> Reader {
        let (tokens, images) = split(&history);
        self.history = history;
        let prompt = Prompt::Replace(tokens, images);
        self.claim()
            .generate(prompt, generation(max_tokens), pieces())
            .await
            .unwrap()
    }

    async fn look_at(&mut self, history: Vec<u32>) {
        let mut reader = self.show(history, 5).await;
        self.read(&mut reader, 99).await.unwrap();
        self.assert_history();
    }
}

async fn start_seeing(allowance: usize) -> (Engine, Arc<AtomicUsize>) {
    let allowance = Arc::new(AtomicUsize::new(allowance));
    let tower = Tower {
        allowance: allowance.clone(),
        ..Tower::default()
    };
    let settings = Settings {
        vision: Ok(Arc::new(tower)),
        ..settings()
    };
    (
        start_with(settings, with_images(capacity(200, 0, 8), true)).await,
        allowance,
    )
}

#[tokio::test]
async fn equal_images_share_kv_and_embeddings_within_a_tenant_and_others_share_nothing() {
    let (engine, _) = start_seeing(usize::MAX).await;
    let prompt = |image| [shown(image), vec![3; 10]].concat();
    let counts = async || {
        let stats = until_quiet(&engine).await;
        (stats.encoded_images, stats.shared_tokens)
    };
    Tracked::spawn(&engine).await.look_at(prompt(1)).await;
    assert_eq!(counts().await, (1, 0));
    Tracked::spawn(&engine).await.look_at(prompt(1)).await;
    assert_eq!(counts().await, (1, 48));
    // The tokens are the same as before.
    Tracked::spawn(&engine).await.look_at(prompt(2)).await;
    assert_eq!(counts().await, (2, 48));
    Tracked::spawn(&engine)
        .await
        .look_at([vec![4], prompt(2)].concat())
        .await;
    assert_eq!(counts().await, (2, 48));
    Tracked::spawn_for(&engine, "other")
        .await
        .look_at(prompt(1))
        .await;
    assert_eq!(counts().await, (3, 48));
}

#[tokio::test]
async fn others_decode_while_an_image_is_encoded_and_a_client_that_leaves_stops_the_tower() {
    let (engine, allowance) = start_seeing(0).await;
    let mut leaving = Tracked::spawn(&engine).await;
    let mut staying = Tracked::spawn(&engine).await;
    let unread = leaving.show(shown(1), 5).await;
    let mut reader = staying.show(shown(2), 5).await;
    Tracked::spawn(&engine).await.run(&[1, 2, 3], 100).await;

    drop(unread);
    until(&engine, |stats| tickets(stats) == 1).await;
    // Its actor answers after it has dropped the ticket.
    leaving.info().await;
    allowance.store(usize::MAX, Ordering::SeqCst);
    staying.read(&mut reader, 99).await.unwrap();
    assert_eq!(staying.history.len(), shown(2).len() + 5);
    assert_eq!(until_quiet(&engine).await.encoded_images, 1);
    leaving.run(&[], 5).await;
    drop((leaving, staying, reader));
    until_empty(&engine).await;
}

#[tokio::test]
async fn an_image_that_cannot_be_decoded_fails_its_call_and_leaves_the_history() {
    let (engine, _) = start_seeing(usize::MAX).await;
    let mut session = Tracked::spawn(&engine).await;
    session.look_at(shown(1)).await;
    let before = session.history.clone();
    let mut reader = session
        .show([&before[..31], &shown(DAMAGED)].concat(), 5)
        .await;
    assert!(
        matches!(next(&mut reader).await, Some(Err(Error::Image(cause))) if cause == "as asked")
    );
    drop(reader);
    session.history = before;
    session.run(&[], 5).await;
}

#[tokio::test]
async fn a_rewind_into_a_tile_is_refused() {
    let (engine, _) = start_seeing(usize::MAX).await;
    let mut session = Tracked::spawn(&engine).await;
    session.look_at(shown(1)).await;
    for len in [1, 30, 32, 38] {
        let refusal = session
            .claim()
            .rewind(len)
            .map(drop)
            .unwrap_err()
            .to_string();
        assert!(refusal.contains("an image lies between"), "{refusal}");
    }
    session.claim().rewind(31).unwrap().keep();
    session.history.truncate(31);
    session.run(&[], 5).await;
}
