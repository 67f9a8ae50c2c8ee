//! Bad requests and settings get an error that names the cause, and change nothing.

use actorlm::{Device, Input, Sampling};

use crate::fixtures::{TINY, builder, complete, greedy, tokens};

#[track_caller]
fn assert_names<T: std::fmt::Debug>(result: Result<T, actorlm::Error>, words: &str) {
    let refusal = result.unwrap_err().to_string();
    assert!(refusal.contains(words), "{refusal}");
}

#[tokio::test]
async fn a_bad_request_leaves_its_session_and_its_neighbour_as_they_were() {
    let runtime = builder(TINY, Device::Cpu)
        .max_context(400)
        .kv_budget(20 << 13)
        .start()
        .await
        .unwrap();
    let session = runtime.spawn().await.unwrap();
    let neighbour = runtime.spawn().await.unwrap();
    let running = neighbour.complete([5, 6, 7], greedy(100)).await.unwrap();
    assert_names(session.generate(greedy(1)).await, "empty");
    session.append([5, 6, 7]).await.unwrap();

    for (input, words) in [
        (Input::from(""), "empty"),
        ([5, 333].into(), "333 is outside the vocabulary"),
        (tokens(1, 398).into(), "--max-context"),
        (tokens(1, 318).into(), "--kv-budget"),
        ("x".repeat(50 << 20).into(), "--max-context"),
    ] {
        assert_names(session.append(input.clone()).await, words);
        assert_names(session.complete(input, greedy(1)).await, words);
    }
    assert_names(session.append(Vec::new()).await, "empty");
    assert_names(
        session.complete(tokens(1, 317), greedy(1)).await,
        "--kv-budget",
    );
    assert_names(session.chat(" \n", greedy(1)).await, "empty");
    assert_names(
        session.chat("🦀".repeat(200), greedy(1)).await,
        "--max-context",
    );

    let base = Sampling::greedy;
    for (sampling, words) in [
        (base().temperature(f32::NAN), "temperature is NaN"),
        (base().temperature(-0.1), "temperature"),
        (base().temperature(f32::INFINITY), "temperature"),
        (base().top_p(0.0), "top_p"),
        (base().top_p(f32::NAN), "top_p"),
        (base().min_p(1.5), "min_p"),
        (base().repetition_penalty(0.0), "repetition_penalty"),
        (base().presence_penalty(3.0), "presence_penalty"),
        (base().frequency_penalty(f32::NAN), "frequency_penalty"),
        (base().logit_bias(5, f32::NEG_INFINITY), "logit_bias"),
        (base().logit_bias(333, 1.0), "outside the vocabulary"),
        (base().max_tokens(0), "max_tokens"),
        (base().top_logprobs(21), "top_logprobs"),
        (base().stop(""), "stop string"),
        (
            (0..65).fold(base(), |sampling, _| sampling.stop("x")),
            "stop strings",
        ),
    ] {
        assert_names(session.complete([8], sampling.clone()).await, words);
        assert_names(session.chat("Hello", sampling).await, words);
    }

    assert_eq!(session.messages(), []);
    let expected = complete(&runtime, [5, 6, 7], greedy(100)).await;
    assert_eq!(
        session
            .generate(greedy(100))
            .await
            .unwrap()
            .finish()
            .await
            .unwrap(),
        expected
    );
    assert_eq!(running.finish().await.unwrap(), expected);
}

#[tokio::test]
async fn a_bad_setting_names_the_cure() {
    let base = || builder(TINY, Device::Cpu);
    assert_names(base().kv_budget(100).start().await, "raise --kv-budget");
    assert_names(
        base().kv_budget(u64::MAX).start().await,
        "lower --kv-budget",
    );
    assert_names(base().max_context(2049).start().await, "from 1 to 2048");
    assert_names(base().max_sessions(0).start().await, "max_sessions");
    assert_names(base().prefill_chunk(0).start().await, "prefill_chunk");
    assert_names(
        base().device(Device::Cuda(999)).start().await,
        "--device cpu",
    );
}
