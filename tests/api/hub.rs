//! Downloads from a local server that answers as the Hugging Face Hub does.
//!
//! The hub redirects a small file to another of its own paths, and a large one to storage on another host.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex};

use crate::command::{Ran, command, run};
use crate::fixtures::TINY;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const WEIGHTS: &str = "model.safetensors";

#[derive(Clone, Copy, PartialEq)]
enum Behaviour {
    Sound,
    /// Storage breaks each connection after a third of the file.
    Flaky,
    Gated,
    CommitWithPath,
    /// Storage flips a bit.
    Corrupt,
    /// The index names a shard that does not exist, beside the single file.
    StaleIndex,
    NoTokenizer,
    /// The repository has only GGUF files, one of them split and in a folder.
    Gguf,
    /// The repository has a DFlash drafter, and so no tokenizer.
    Drafter,
}

struct Request {
    method: String,
    path: String,
    has_token: bool,
    offset: usize,
}

struct Hub {
    endpoint: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

fn read_request(socket: &TcpStream) -> Request {
    let lines = BufReader::new(socket).lines().map(Result::unwrap);
    let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let words = Vec::from_iter(lines[0].split(' '));
    let range = lines
        .iter()
        .find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-'));
    Request {
        method: words[0].into(),
        path: words[1].into(),
        has_token: lines
            .iter()
            .any(|line| line == "authorization: Bearer secret"),
        offset: range.map_or(0, |offset| offset.parse().unwrap()),
    }
}

fn sha256(bytes: &[u8]) -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    digest
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

/// The status with any headers, and the body.
fn answer(request: &Request, behaviour: Behaviour, storage: &str) -> (String, Vec<u8>) {
    let file = request.path.rsplit('/').next().unwrap();
    let stored = match (behaviour, file) {
        (Behaviour::StaleIndex, "model.safetensors.index.json") => {
            Some(br#"{"weight_map": {"a": "model-00001-of-00002.safetensors"}}"#.to_vec())
        }
        (Behaviour::StaleIndex, COMMIT) => Some(
            br#"{"siblings": [{"rfilename": "README.md"}, {"rfilename": "model.safetensors"}]}"#
                .to_vec(),
        ),
        (Behaviour::Gguf, "main" | COMMIT) => {
            let files = [
                "README.md",
                "gguf-qwen2.gguf",
                "mixed/mixed-00001-of-00002.gguf",
                "mixed/mixed-00002-of-00002.gguf",
            ];
            let siblings = files.map(|name| serde_json::json!({ "rfilename": name }));
            Some(
                serde_json::json!({ "siblings": siblings })
                    .to_string()
                    .into(),
            )
        }
        (Behaviour::Gguf, _) => std::fs::read(Path::new("tests/fixtures/gguf").join(file)).ok(),
        (Behaviour::Drafter, _) => {
            std::fs::read(Path::new("tests/fixtures/dflash-llama").join(file)).ok()
        }
        (Behaviour::NoTokenizer, "tokenizer.json") => None,
        _ => std::fs::read(Path::new(TINY).join(file)).ok(),
    };
    let Some(mut bytes) = stored else {
        return ("404 Not Found".into(), Vec::new());
    };
    let etag = sha256(&bytes);
    let mut commit = format!("x-repo-commit: {COMMIT}");
    match behaviour {
        Behaviour::Gated => return ("401 Unauthorized".into(), Vec::new()),
        Behaviour::CommitWithPath => commit = "x-repo-commit: ../../escaped".into(),
        Behaviour::Corrupt if file == WEIGHTS => *bytes.last_mut().unwrap() ^= 1,
        _ => {}
    }
    let head = match (request.path.contains("/resolve/"), file) {
        (true, WEIGHTS) => format!(
            "302 Found\r\nlocation: {storage}/storage/{file}\r\n{commit}\r\nx-linked-etag: \"{etag}\"\r\nx-linked-size: {}",
            bytes.len()
        ),
        (true, _) => format!("307 Temporary Redirect\r\nlocation: /api/resolve-cache/{file}"),
        (false, _) if request.offset > 0 => {
            return ("206 Partial Content".into(), bytes[request.offset..].into());
        }
        (false, _) => return (format!("200 OK\r\n{commit}\r\netag: W/\"{etag}\""), bytes),
    };
    (head, Vec::new())
}

impl Hub {
    fn start(behaviour: Behaviour) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] = listeners
            .each_ref()
            .map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let requests = Arc::new(Mutex::new(Vec::new()));
        let third = std::fs::metadata(Path::new(TINY).join(WEIGHTS))
            .unwrap()
            .len() as usize
            / 3
            + 1;
        for listener in listeners {
            let requests = requests.clone();
            let storage = storage.clone();
            std::thread::spawn(move || {
                for mut socket in listener.incoming().map(Result::unwrap) {
                    let request = read_request(&socket);
                    let (head, mut body) = answer(&request, behaviour, &storage);
                    let head = format!(
                        "HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
                        body.len()
                    );
                    if request.method == "HEAD" {
                        body.clear();
                    } else if behaviour == Behaviour::Flaky && request.path.starts_with("/storage")
                    {
                        body.truncate(third);
                    }
                    requests.lock().unwrap().push(request);
                    let _ = socket.write_all(&[head.as_bytes(), &body].concat());
                }
            });
        }
        Self { endpoint, requests }
    }

    fn take_paths(&self) -> Vec<String> {
        let requests = std::mem::take(&mut *self.requests.lock().unwrap());
        requests.into_iter().map(|request| request.path).collect()
    }

    fn chat(&self, home: &Path) -> Ran {
        self.chat_with("owner/tiny", home, "0")
    }

    fn chat_with(&self, model: &str, home: &Path, offline: &str) -> Ran {
        self.run(
            command(model, &["chat", "Hi", "--regex", "yes"]),
            home,
            offline,
        )
    }

    fn run(&self, mut chat: std::process::Command, home: &Path, offline: &str) -> Ran {
        chat.env("HF_HUB_OFFLINE", offline)
            .env("HF_ENDPOINT", &self.endpoint)
            .env("HF_HOME", home)
            .env("HF_TOKEN", "secret")
            .env("NO_PROXY", "*");
        run(
            chat.env_remove("HF_HUB_CACHE")
                .env_remove("HF_HUB_DISABLE_IMPLICIT_TOKEN"),
            b"",
        )
    }
}

#[test]
fn a_download_resumes_keeps_the_token_from_storage_and_then_works_offline() {
    let hub = Hub::start(Behaviour::Flaky);
    let home = tempfile::tempdir().unwrap();
    let ran = hub.chat(home.path());
    assert_eq!(ran.out.trim(), "yes", "{}", ran.err);
    let snapshot = home
        .path()
        .join("hub/models--owner--tiny/snapshots")
        .join(COMMIT);
    assert!(
        std::fs::read(snapshot.join(WEIGHTS)).unwrap()
            == std::fs::read(Path::new(TINY).join(WEIGHTS)).unwrap()
    );

    let requests = std::mem::take(&mut *hub.requests.lock().unwrap());
    let (to_storage, to_hub): (Vec<_>, Vec<_>) = requests
        .iter()
        .partition(|request| request.path.starts_with("/storage"));
    assert_eq!(to_storage.len(), 3);
    assert!(to_storage.iter().all(|request| !request.has_token));
    assert!(to_hub.iter().all(|request| request.has_token));

    assert_eq!(hub.chat(home.path()).out.trim(), "yes");
    assert!(hub.requests.lock().unwrap().is_empty());
}

#[test]
fn two_processes_download_each_file_once() {
    let hub = Hub::start(Behaviour::Sound);
    let home = tempfile::tempdir().unwrap();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert_eq!(hub.chat(home.path()).out.trim(), "yes"));
        }
    });
    let requests = hub.requests.lock().unwrap();
    assert_eq!(
        requests
            .iter()
            .filter(|request| request.path.starts_with("/storage"))
            .count(),
        1
    );
}

#[test]
fn a_gated_model_and_a_path_in_a_commit_are_refused() {
    for (behaviour, words) in [
        (Behaviour::Gated, "set HF_TOKEN"),
        (Behaviour::CommitWithPath, "no valid commit and ETag"),
    ] {
        let home = tempfile::tempdir().unwrap();
        let ran = Hub::start(behaviour).chat(home.path());
        assert!(ran.err.contains(words), "{}", ran.err);
        assert_eq!(std::fs::read_dir(home.path()).unwrap().count(), 0);
    }
}

#[test]
fn wrong_bytes_are_never_kept_and_a_damaged_cache_is_mended() {
    let home = tempfile::tempdir().unwrap();
    let ran = Hub::start(Behaviour::Corrupt).chat(home.path());
    assert!(
        ran.err
            .contains("model.safetensors does not have the length and the hash"),
        "{}",
        ran.err
    );

    let blob = |file: &str| {
        let etag = sha256(&std::fs::read(Path::new(TINY).join(file)).unwrap());
        home.path().join("hub/models--owner--tiny/blobs").join(etag)
    };
    std::fs::write(blob(WEIGHTS).with_extension("incomplete"), [0; 1000]).unwrap();
    let hub = Hub::start(Behaviour::Sound);
    assert_eq!(hub.chat(home.path()).out.trim(), "yes");
    std::fs::remove_file(blob("tokenizer_config.json")).unwrap();
    assert_eq!(hub.chat(home.path()).out.trim(), "yes");
}

#[test]
fn a_revision_is_fetched_and_then_found_offline_by_its_name_or_commit() {
    let hub = Hub::start(Behaviour::Sound);
    let home = tempfile::tempdir().unwrap();
    let model = "owner/tiny@refs/pr/3";
    assert!(
        hub.chat_with(model, home.path(), "1")
            .err
            .contains("HF_HUB_OFFLINE")
    );
    assert!(hub.take_paths().is_empty());

    assert_eq!(hub.chat_with(model, home.path(), "0").out.trim(), "yes");
    assert_eq!(
        hub.take_paths()[0],
        "/owner/tiny/resolve/refs%2Fpr%2F3/config.json"
    );
    for model in [model, &format!("owner/tiny@{COMMIT}")] {
        assert_eq!(hub.chat_with(model, home.path(), "true").out.trim(), "yes");
    }
    assert!(
        hub.chat_with("owner/tiny", home.path(), "1")
            .err
            .contains("HF_HUB_OFFLINE")
    );
    assert!(hub.take_paths().is_empty());
}

#[test]
fn a_cache_without_the_template_is_completed() {
    let hub = Hub::start(Behaviour::Sound);
    let home = tempfile::tempdir().unwrap();
    hub.chat(home.path());
    let snapshot = home
        .path()
        .join("hub/models--owner--tiny/snapshots")
        .join(COMMIT);
    std::fs::remove_file(snapshot.join("tokenizer_config.json")).unwrap();
    hub.take_paths();
    assert_eq!(hub.chat(home.path()).out.trim(), "yes");
    assert!(
        hub.take_paths()
            .iter()
            .all(|path| path.ends_with("tokenizer_config.json"))
    );
}

#[test]
fn a_stale_index_is_passed_over_and_a_missing_tokenizer_is_found_before_the_weights() {
    let home = tempfile::tempdir().unwrap();
    let hub = Hub::start(Behaviour::NoTokenizer);
    assert!(
        hub.chat(home.path())
            .err
            .contains("the hub has no tokenizer.json")
    );
    assert!(hub.take_paths().iter().all(|path| !path.ends_with(WEIGHTS)));

    let ran = Hub::start(Behaviour::StaleIndex).chat(home.path());
    assert_eq!(ran.out.trim(), "yes", "{}", ran.err);
}

#[test]
fn a_drafter_downloads_its_weights_only_for_its_own_model_and_is_reported_if_it_is_never_right() {
    let home = tempfile::tempdir().unwrap();
    let hub = Hub::start(Behaviour::Drafter);
    let chat = |model, offline| {
        let arguments = [
            "chat",
            "Hi",
            "--speculate",
            "owner/drafter",
            "--draft-tokens",
            "2",
            "--temperature",
            "0",
            "--max-tokens",
            "100",
        ];
        hub.run(command(model, &arguments), home.path(), offline)
    };
    let refused = chat("tests/fixtures/tiny-qwen3", "0");
    assert!(
        refused.err.contains("made for another model"),
        "{}",
        refused.err
    );
    assert!(
        hub.take_paths()
            .iter()
            .all(|path| path.ends_with("config.json"))
    );

    for offline in ["0", "1"] {
        let ran = chat(TINY, offline);
        assert!(
            ran.status == 0 && ran.err.contains("check that it was made for this model"),
            "{}",
            ran.err
        );
        assert_eq!(hub.take_paths().is_empty(), offline == "1");
    }
}

#[test]
fn a_quantisation_downloads_only_its_own_parts_and_then_works_offline() {
    let hub = Hub::start(Behaviour::Gguf);
    let home = tempfile::tempdir().unwrap();
    let chat = |model, offline| hub.chat_with(model, home.path(), offline);
    let ran = chat("owner/tiny-GGUF:MIXED", "0");
    assert_eq!(ran.out.trim(), "yes", "{}", ran.err);
    assert!(hub.take_paths().iter().all(|path| !path.contains("qwen")));
    assert_eq!(chat("owner/tiny-GGUF:qwen2", "0").out.trim(), "yes");
    hub.take_paths();

    assert_eq!(chat("owner/tiny-GGUF:mixed", "1").out.trim(), "yes");
    assert!(
        chat("owner/tiny-GGUF:Q3_K_M", "0")
            .err
            .contains("Q3_K_M is not implemented")
    );
    assert!(hub.take_paths().is_empty());
    let refusal = chat("owner/tiny-GGUF", "0").err;
    assert!(
        refusal.contains(":Q4_K_M matches no file") && refusal.contains("gguf-qwen2.gguf"),
        "{refusal}"
    );
}
