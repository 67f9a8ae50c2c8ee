//! GGUF files that llama.cpp's own tools wrote, through `tests/reference/make_gguf.py`.

use std::path::{Path, PathBuf};

use actorlm::{Device, Weights};

use crate::exact::{check_company, crowd};
use crate::fixtures::{
    Altered, assert_refused, builder, complete, greedy, read_json, sized, start, tokens,
};
use crate::reference::{assert_as_close_on_average, check, check_against};

const FOLDER: &str = "tests/fixtures/gguf";
const PARTS: [&str; 2] = ["mixed-00001-of-00002.gguf", "mixed-00002-of-00002.gguf"];
const MIXED: &str = "tests/fixtures/gguf/mixed-00001-of-00002.gguf";
const QWEN: &str = "tests/fixtures/gguf/gguf-qwen2.gguf";

#[tokio::test]
async fn every_family_agrees_with_transformers() {
    let files = std::fs::read_dir(FOLDER)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let mut checked = 0;
    for file in files {
        let name = file.file_stem().unwrap().to_str().unwrap();
        if !name.starts_with("mixed") {
            assert_as_close_on_average(check(builder(&file, Device::Cpu), name, Device::Cpu).await);
            checked += 1;
        }
    }
    assert_eq!(checked, 16);
}

async fn every_type_agrees_with_transformers_on_the_values_it_spells(device: Device) {
    assert_as_close_on_average(check(builder(MIXED, device), "gguf-mixed", device).await);
}

async fn company_changes_no_bit(device: Device) {
    let mut jobs = crowd(sized(device, 300, 20), sized(device, 30, 4));
    jobs.truncate(sized(device, 64, 6));
    check_company(MIXED, device, 64 << 20, jobs).await;
}

on_every_device!(
    every_type_agrees_with_transformers_on_the_values_it_spells,
    company_changes_no_bit
);

/// The files that `make_gguf.py --published` wrote into `ACTORLM_GGUF_FOLDER`, and that have a reference with this ending.
fn published(ending: &str) -> Vec<(PathBuf, PathBuf)> {
    let folder = std::env::var("ACTORLM_GGUF_FOLDER").expect("ACTORLM_GGUF_FOLDER is set");
    let files = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let models = files.filter(|file| file.extension().is_some_and(|kind| kind == "gguf"));
    let pairs = models.map(|file| (file.with_extension(ending), file));
    let pairs = Vec::from_iter(pairs.filter(|(reference, _)| reference.exists()));
    assert!(!pairs.is_empty());
    pairs
}

mod published {
    use super::*;

    #[tokio::test]
    #[ignore = "needs the files of make_gguf.py --published"]
    async fn vocabularies_give_the_ids_that_llama_cpp_gives() {
        let mut differing = Vec::new();
        for (reference, file) in published("ids.json") {
            let runtime = start(&file, Device::Cpu).await;
            let cases: Vec<(String, Vec<u32>)> =
                serde_json::from_value(read_json(reference)).unwrap();
            let wrong = Vec::from_iter(
                cases
                    .iter()
                    .filter(|(text, ids)| runtime.tokenize(text).unwrap() != *ids),
            );
            println!("{file:?}: {} of {} differ", wrong.len(), cases.len());
            if let Some((text, ids)) = wrong.iter().min_by_key(|(text, _)| text.len()) {
                differing.push(format!(
                    "{file:?} {text:?}: {:?} for {ids:?}",
                    runtime.tokenize(text)
                ));
            }
        }
        assert!(differing.is_empty(), "{differing:#?}");
    }

    async fn check_models(device: Device) {
        for (reference, file) in published("json") {
            assert_as_close_on_average(
                check_against(builder(&file, device), &reference, device).await,
            );
            let mut jobs = crowd(200, 10);
            jobs.truncate(12);
            check_company(file.to_str().unwrap(), device, 512 << 20, jobs).await;
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the files of make_gguf.py --published"]
    async fn models_are_right_and_exact_on_the_cpu() {
        check_models(Device::Cpu).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the files of make_gguf.py --published, and an NVIDIA GPU"]
    async fn models_are_right_and_exact_on_cuda() {
        check_models(Device::Cuda(0)).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs the files of make_gguf.py --published, and a GPU"]
    async fn models_are_right_and_exact_on_wgpu() {
        check_models(Device::Wgpu).await;
    }
}

#[tokio::test]
async fn a_model_opens_by_any_part_by_its_folder_or_without_an_extension() {
    let reply = async |model: &Path| {
        complete(&start(model, Device::Cpu).await, tokens(1, 9), greedy(3)).await
    };
    let folder = tempfile::tempdir().unwrap();
    for part in PARTS {
        std::fs::copy(Path::new(FOLDER).join(part), folder.path().join(part)).unwrap();
    }
    std::fs::write(folder.path().join("mmproj-F16.gguf"), "").unwrap();
    let expected = reply(MIXED.as_ref()).await;
    assert_eq!(reply(&folder.path().join(PARTS[1])).await, expected);
    assert_eq!(reply(folder.path()).await, expected);

    let blob = folder.path().join("sha256-0123");
    std::fs::copy(QWEN, &blob).unwrap();
    assert_eq!(reply(&blob).await, reply(QWEN.as_ref()).await);
    assert_refused(FOLDER, &["several GGUF files", "gguf-qwen2.gguf"]).await;
    assert_refused("missing/model.gguf", &["there is no model"]).await;
}

#[tokio::test]
async fn fewer_bits_can_be_asked_for_and_a_snapshot_still_loads() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("s");
    let session = start(MIXED, Device::Cpu).await.spawn().await.unwrap();
    session.append(tokens(1, 40)).await.unwrap();
    session.save(&path).await.unwrap();
    let small = builder(MIXED, Device::Cpu)
        .weights(Weights::Int4)
        .start()
        .await
        .unwrap();
    let reply = crate::fixtures::go_on(&small.load(&path).await.unwrap(), greedy(4)).await;
    assert_eq!(reply, complete(&small, tokens(1, 40), greedy(4)).await);
}

#[tokio::test]
async fn a_missing_or_renamed_part_is_named() {
    let copy = Altered::of(FOLDER);
    std::fs::remove_file(copy.file(PARTS[1])).unwrap();
    assert_refused(copy.file(PARTS[0]), &[PARTS[1]]).await;
    std::fs::rename(copy.file(PARTS[0]), copy.file("whole.gguf")).unwrap();
    assert_refused(copy.file("whole.gguf"), &["part 1 of 2"]).await;
}

#[tokio::test]
async fn a_truncated_or_lying_file_is_refused_with_its_fault() {
    let whole = std::fs::read(QWEN).unwrap();
    let after = |text: &str| {
        whole
            .windows(text.len())
            .position(|bytes| bytes == text.as_bytes())
            .unwrap()
            + text.len()
    };
    let with = |at: usize, bytes: &[u8]| [&whole[..at], bytes, &whole[at + bytes.len()..]].concat();
    let huge = (1_u64 << 60).to_le_bytes();
    // After a tensor's name come its number of dimensions, two sizes, its type and its offset.
    let tensor = after("blk.1.ffn_down.weight");
    let cases = [
        (Vec::new(), "not a GGUF file"),
        (
            b"version https://git-lfs.github.com/spec/v1".to_vec(),
            "Git LFS pointer",
        ),
        (whole[..1000].to_vec(), "truncated"),
        (whole[..whole.len() - 100].to_vec(), "truncated"),
        (with(4, &[1]), "version 1"),
        (with(4, &[0, 0, 0, 3]), "big-endian"),
        (with(8, &huge), "tensors, and the limit"),
        (with(16, &huge), "keys, and the limit"),
        (with(24, &huge), "runs past its end"),
        (
            with(after("tokenizer.ggml.tokens") + 8, &huge),
            "items of metadata",
        ),
        (
            with(after("general.architecture") + 12, b"mamba"),
            "architecture \"mamba\"",
        ),
        (with(after("gpt-"), b"9"), "pre-tokenizer \"gpt-9\""),
        (
            with(after("qwen2.block_count") + 4, &[1]),
            "blk.1.attn_k.bias",
        ),
        (with(after("qwen2.block_count") + 4, &[3]), "which it lacks"),
        (
            with(after("qwen2.block_count") + 4, &[0]),
            "qwen2.block_count",
        ),
        (
            with(after("qwen2.rope.freq_base") + 4, &f32::NAN.to_le_bytes()),
            "not a finite number",
        ),
        (
            with(after("qwen2.rope.freq_base") + 4, &(-1_f32).to_le_bytes()),
            "rope.freq_base in the GGUF file",
        ),
        (with(tensor + 4, &huge), "impossible shape"),
        (with(tensor + 20, &[11]), "type Q3_K"),
        (with(tensor + 24, &[0; 8]), "overlaps"),
        (with(tensor + 24, &[255; 8]), "truncated"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model.gguf");
    for (bytes, fault) in cases {
        std::fs::write(&file, bytes).unwrap();
        assert_refused(&file, &[fault]).await;
    }
}
