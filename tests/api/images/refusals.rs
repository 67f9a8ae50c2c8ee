//! Images that cannot be used.

use actorlm::{Device, Image, Message};
use serde_json::json;

use super::{IDEFICS3, look, picture, showing, turn};
use crate::fixtures::{Altered, TINY, builder, greedy, start};

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    for name in [
        "palette.png",
        "progressive.jpg",
        "turned-6.jpg",
        "lossy.webp",
        "interlaced.gif",
    ] {
        let image = picture(&format!("saved/{name}"));
        // A GIF's last byte comes after its frame.
        for len in 12..image.bytes().len() - 1 {
            let refusal = Image::new(&image.bytes()[..len]).unwrap_err().to_string();
            assert!(refusal.contains("cut short"), "{name} at {len}: {refusal}");
        }
    }
}

#[test]
fn another_format_or_too_large_a_size_is_refused_with_the_cause() {
    let mut vast = picture("saved/alpha.gif").bytes().to_vec();
    vast[6..10].copy_from_slice(&[0x30, 0x75, 0x30, 0x75]);
    let long = [picture("small.png").bytes(), &vec![0; 32 << 20]].concat();
    for (bytes, cause) in [
        (&b""[..], "empty"),
        (b"BM6\0\0\0", "BMP"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b" <svg/>", "SVG"),
        (b"iVBORw0KGgo", "no known format"),
        (&vast, "30000 by 30000 pixels"),
        (&long, "32 MiB"),
    ] {
        let refusal = Image::new(bytes).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[tokio::test]
async fn a_model_that_cannot_see_says_why_and_still_reads_text() {
    let odd_tower = Altered::of(IDEFICS3).set("config.json", json!({ "scale_factor": 5 }));
    for (builder, cause) in [
        (builder(TINY, Device::Cpu), "reads only text"),
        (builder(IDEFICS3, Device::Cpu).vision(false), "--no-vision"),
        (
            builder("tests/fixtures/tiny-ministral3", Device::Cpu),
            "not implemented",
        ),
        (builder(&odd_tower, Device::Cpu), "image_size"),
    ] {
        let runtime = builder.start().await.unwrap();
        let session = runtime.spawn().await.unwrap();
        let refusal = session
            .chat(showing("small.png"), greedy(1))
            .await
            .unwrap_err()
            .to_string();
        assert!(refusal.contains(cause) && !runtime.can_see(), "{refusal}");
        assert_eq!(turn(&session, Message::user("Hello")).await.len(), 8);
    }
}

#[tokio::test]
async fn too_many_images_and_damaged_pixels_leave_the_conversation_as_it_was() {
    let runtime = start(IDEFICS3, Device::Cpu).await;
    let session = runtime.spawn().await.unwrap();
    let many = |count| {
        (0..count).fold(Message::user("All these"), |message, _| {
            message.with_image(picture("small.png"))
        })
    };
    let mut damaged = picture("wide.png").bytes().to_vec();
    damaged[200..300].fill(7);
    let damaged = Message::user("This").with_image(Image::new(damaged).unwrap());
    for (message, cause) in [
        (many(4097), "4096"),
        (many(30), "context"),
        (damaged, "damaged"),
    ] {
        let outcome = async { session.chat(message, greedy(1)).await?.finish().await };
        let refusal = outcome.await.unwrap_err().to_string();
        assert!(refusal.contains(cause), "{refusal}");
        assert!(session.messages().is_empty() && session.history().await.unwrap().is_empty());
    }
    assert_eq!(
        turn(&session, showing("wide.png")).await,
        look(&runtime, showing("wide.png")).await
    );
}
