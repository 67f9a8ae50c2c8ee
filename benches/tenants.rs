//! How tenants share a server, measured by clients over HTTP and gRPC: the first tokens of a quiet tenant beside a
//! flood, the tokens of two busy tenants with weights 3 and 1, and the throughput of 1,000 tenants against one's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use actorlm::serve::proto::actorlm::output::Payload;
use actorlm::serve::proto::actorlm::session_service_client::SessionServiceClient;
use actorlm::serve::proto::actorlm::{CompleteRequest, CreateRequest, Input, Sampling};
use actorlm::serve::{Server, Settings, connect};
use actorlm::{ModelFlags, Runtime};
use clap::Parser;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::task::JoinSet;

type Failure = Box<dyn std::error::Error + Send + Sync>;

const CHATS: u64 = 8;
/// Each chat has this many turns, each of so many tokens in and out, and then begins again.
const TURNS: u64 = 8;
const TURN_PROMPT_TOKENS: usize = 200;
const TURN_REPLY_TOKENS: u32 = 32;
const MANY_TENANTS: usize = 1000;
/// The requests of the busy tenants, and of the many.
const BUSY_PROMPT_TOKENS: usize = 256;
const BUSY_REPLY_TOKENS: usize = 128;

#[derive(Parser)]
struct Flags {
    /// Use random weights, so that the model needs only a config.json
    #[arg(long)]
    random_weights: bool,
    /// The loads to measure
    #[arg(long, value_delimiter = ',', default_value = "flood,weights,many", value_parser = ["flood", "weights", "many"])]
    loads: Vec<String>,
    /// The requests that the flood keeps in progress
    #[arg(long, default_value_t = 2000)]
    flood: usize,
    /// The lengths of the flood's prompts, each measured in turn
    #[arg(long, value_delimiter = ',', default_value = "1024,8192")]
    flood_prompt: Vec<usize>,
    /// The length of the flood's replies
    #[arg(long, default_value_t = 256)]
    flood_reply: usize,
    /// The requests that each busy tenant keeps in progress
    #[arg(long, default_value_t = 1000)]
    busy: usize,
    /// How long each load is measured, after half as long to warm up
    #[arg(long, default_value = "10s")]
    time: humantime::Duration,
    /// How often one tenant and 1,000 are measured in turns
    #[arg(long, default_value_t = 2)]
    runs: usize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Clone)]
struct Clients {
    runtime: Runtime,
    http: String,
    grpc: String,
    client: reqwest::Client,
    /// No two of the flood's prompts are alike.
    next_seed: Arc<AtomicU64>,
}

/// Each tenant's key is its name.
fn tenants_file() -> String {
    let named = [("quiet", 1), ("flood", 1), ("heavy", 3), ("light", 1)]
        .map(|(name, weight)| (name.to_owned(), weight));
    let all = named
        .into_iter()
        .chain((0..MANY_TENANTS).map(|index| (format!("t{index}"), 1)));
    all.map(|(name, weight)| {
        let hash: String = Sha256::digest(&name)
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        format!("[tenants.{name}]\nkey_sha256 = [\"{hash}\"]\nweight = {weight}\n")
    })
    .collect()
}

impl Clients {
    fn prompt(&self, seed: u64, len: usize) -> Vec<u32> {
        let mut random = fastrand::Rng::with_seed(seed);
        (0..len)
            .map(|_| random.u32(..self.runtime.vocab_size() as u32))
            .collect()
    }

    /// Has a client for each of `tenants` send one request after another, and adds the replies' tokens to `tokens`.
    fn load(
        &self,
        tenants: impl Iterator<Item = String>,
        prompt: usize,
        reply: usize,
        tokens: &Arc<AtomicU64>,
    ) -> JoinSet<Result<(), Failure>> {
        let requests = move |clients: Self, tenant: String, tokens: Arc<AtomicU64>| async move {
            loop {
                let prompt =
                    clients.prompt(clients.next_seed.fetch_add(1, Ordering::Relaxed), prompt);
                let body = format!(
                    r#"{{"prompt":{prompt:?},"max_tokens":{reply},"temperature":0,"ignore_eos":true}}"#
                );
                let request = clients
                    .client
                    .post(format!("http://{}/v1/completions", clients.http))
                    .bearer_auth(&tenant);
                let answer: Value = request.body(body).send().await?.json().await?;
                let count = answer["usage"]["completion_tokens"]
                    .as_u64()
                    .ok_or_else(|| answer.to_string())?;
                tokens.fetch_add(count, Ordering::Relaxed);
            }
        };
        tenants
            .map(|tenant| requests(self.clone(), tenant, tokens.clone()))
            .collect()
    }

    async fn stop(&self, mut load: JoinSet<Result<(), Failure>>) -> Result<(), Failure> {
        if let Some(ended) = load.try_join_next() {
            ended??;
        }
        load.shutdown().await;
        Ok(())
    }

    async fn until_idle(&self) -> Result<(), Failure> {
        while self.runtime.admin().stats().await?.sessions > 0 {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    /// One chat's turns: the wait for each first token, and the digest of every token's logits.
    async fn chat(self, seed: u64) -> Result<(Vec<Duration>, Vec<u64>), Failure> {
        let mut sessions = SessionServiceClient::new(connect(&self.grpc, Some("quiet"))?);
        let session_id = sessions
            .create(CreateRequest::default())
            .await?
            .into_inner()
            .session_id;
        let mut waits = Vec::new();
        let mut digests = Vec::new();
        for turn in 0..TURNS {
            let request = CompleteRequest {
                session_id: session_id.clone(),
                input: Some(Input {
                    token_ids: self.prompt(!(seed * TURNS + turn), TURN_PROMPT_TOKENS),
                    text: String::new(),
                }),
                sampling: Some(Sampling {
                    max_tokens: Some(TURN_REPLY_TOKENS),
                    ignore_eos: true,
                    ..Sampling::default()
                }),
            };
            let mut asked = Some(Instant::now());
            let mut outputs = sessions.complete(request).await?.into_inner();
            while let Some(output) = outputs.message().await? {
                if let Some(Payload::Piece(piece)) = output.payload {
                    waits.extend(asked.take().map(|asked| asked.elapsed()));
                    digests.push(piece.logits_digest);
                }
            }
        }
        Ok((waits, digests))
    }

    /// One round of all chats at once. The tenant is erased afterwards, so that no later round finds its prompts cached.
    async fn chats(&self) -> Result<(Vec<Duration>, Vec<u64>), Failure> {
        let chats = Vec::from_iter((0..CHATS).map(|seed| tokio::spawn(self.clone().chat(seed))));
        let mut waits = Vec::new();
        let mut digests = Vec::new();
        for chat in chats {
            let (own_waits, own_digests) = chat.await??;
            waits.extend(own_waits);
            digests.extend(own_digests);
        }
        self.runtime.admin().erase_tenant("quiet").await?;
        Ok((waits, digests))
    }

    /// The chats begin together with the flood, so its arrival is measured too.
    async fn beside_flood(&self, flags: &Flags, prompt: usize) -> Result<Value, Failure> {
        let (_, alone) = self.chats().await?;
        let before = self.runtime.admin().stats().await?;
        let flood = self.load(
            vec!["flood".into(); flags.flood].into_iter(),
            prompt,
            flags.flood_reply,
            &Arc::default(),
        );
        let started = Instant::now();
        let mut waits = Vec::new();
        let mut has_same_bits = true;
        while started.elapsed() < 2 * *flags.time {
            let (round, digests) = self.chats().await?;
            waits.extend(round);
            has_same_bits &= digests == alone;
        }
        let after = self.runtime.admin().stats().await?;
        let seconds = started.elapsed().as_secs_f64();
        self.stop(flood).await?;
        self.until_idle().await?;
        waits.sort_unstable();
        let at = |share: f64| {
            waits[((waits.len() - 1) as f64 * share).ceil() as usize].as_secs_f64() * 1e3
        };
        Ok(json!({
            "load": "flood", "flood_prompt": prompt, "turns": waits.len(), "ttft_p50_ms": at(0.5), "ttft_p99_ms": at(0.99), "ttft_max_ms": at(1.0),
            "same_bits": has_same_bits, "computed_tok_s": (after.computed_tokens - before.computed_tokens) as f64 / seconds,
            "running": after.running, "waiting": after.waiting, "preemptions": after.preemptions - before.preemptions,
        }))
    }

    async fn by_weight(&self, flags: &Flags) -> Result<Value, Failure> {
        let tokens: [Arc<AtomicU64>; 2] = Default::default();
        let start = |tenant: &str, tokens| {
            self.load(
                vec![tenant.into(); flags.busy].into_iter(),
                BUSY_PROMPT_TOKENS,
                BUSY_REPLY_TOKENS,
                tokens,
            )
        };
        let loads = [start("heavy", &tokens[0]), start("light", &tokens[1])];
        let mut counts = [0; 2];
        for time in [*flags.time / 2, 2 * *flags.time] {
            tokio::time::sleep(time).await;
            counts = tokens
                .each_ref()
                .map(|tokens| tokens.swap(0, Ordering::Relaxed));
        }
        for load in loads {
            self.stop(load).await?;
        }
        self.until_idle().await?;
        Ok(
            json!({ "load": "weights", "heavy_tokens": counts[0], "light_tokens": counts[1], "ratio": counts[0] as f64 / counts[1] as f64 }),
        )
    }

    /// The tokens that are sampled in a second, with 1,000 clients spread over so many tenants.
    async fn throughput(&self, flags: &Flags, tenants: usize) -> Result<f64, Failure> {
        let names = (0..MANY_TENANTS).map(|index| format!("t{}", index % tenants));
        let load = self.load(
            names,
            BUSY_PROMPT_TOKENS,
            BUSY_REPLY_TOKENS,
            &Arc::default(),
        );
        tokio::time::sleep(*flags.time / 2).await;
        let before = self.runtime.admin().stats().await?.sampled_tokens;
        let started = Instant::now();
        tokio::time::sleep(*flags.time).await;
        let rate = (self.runtime.admin().stats().await?.sampled_tokens - before) as f64
            / started.elapsed().as_secs_f64();
        self.stop(load).await?;
        self.until_idle().await?;
        Ok(rate)
    }
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let flags = Flags::parse();
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, tenants_file())?;
    let mut settings = Settings::default();
    settings.http.set_port(0);
    settings.grpc.set_port(0);
    settings.tenants_file = Some(file.path().into());
    let server = Server::bind(settings).await?;
    let runtime = flags
        .model
        .builder()
        .random_weights(flags.random_weights)
        .start()
        .await?;
    let clients = Clients {
        runtime: runtime.clone(),
        http: server.http_addr().to_string(),
        grpc: server.grpc_addr().to_string(),
        client: reqwest::Client::builder().no_proxy().build()?,
        next_seed: Arc::default(),
    };
    tokio::spawn(server.run(runtime.clone(), std::future::pending()));

    let wants = |name: &str| flags.loads.iter().any(|load| load == name);
    for &prompt in flags.flood_prompt.iter().filter(|_| wants("flood")) {
        println!("{}", clients.beside_flood(&flags, prompt).await?);
    }
    if wants("weights") {
        println!("{}", clients.by_weight(&flags).await?);
    }
    for run in (0..flags.runs).filter(|_| wants("many")) {
        // The order alternates, as a card slows down while it warms up.
        let mut rates = [0.0; 2];
        for index in [run % 2, 1 - run % 2] {
            rates[index] = clients.throughput(&flags, [1, MANY_TENANTS][index]).await?;
        }
        let [one, many] = rates;
        println!(
            "{}",
            json!({ "load": "many", "one_tenant_tok_s": one, "many_tenants_tok_s": many, "ratio": many / one })
        );
    }
    runtime.shutdown().await;
    Ok(())
}
