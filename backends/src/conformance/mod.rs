//! What every back end must do, checked on each of them with the same code.

mod forward;
pub(crate) mod harness;
mod programs;
mod reference;
mod sampling;
mod sharing;
mod transfer;

use crate::cpu::{CpuBackend, Isa};
use crate::{Backend, LoadOptions, Model};
use harness::Harness;
use programs::slim_mixed_program;
pub(crate) use programs::{
    gpt_oss_programs, mixed_program, quantized_programs, recurrent_programs, varied_programs,
};
#[cfg(feature = "cuda")]
pub(crate) use programs::{mtp_program, wide_programs};

/// Opens a model on the back end under test.
pub(crate) type Open<'a> = &'a dyn Fn(&Model) -> Box<dyn Backend>;

fn is_sanitized() -> bool {
    std::env::var_os("ACTORLM_SLIM_TESTS").is_some()
}

#[derive(Clone, Copy)]
struct Subject<'a> {
    open: Open<'a>,
    /// A software rasteriser, or a GPU under a sanitizer, gets narrower matrices and fewer tokens.
    is_slow: bool,
    /// Whether linears over FP8 weights may round their inputs to FP8 too, which the reference does not.
    has_fp8_inputs: bool,
}

impl<'a> Subject<'a> {
    fn hardware(open: Open<'a>) -> Self {
        Self {
            open,
            is_slow: is_sanitized(),
            has_fp8_inputs: false,
        }
    }

    fn sized<T>(self, usual: T, when_slow: T) -> T {
        if self.is_slow { when_slow } else { usual }
    }

    fn harness(self) -> Harness {
        Harness::of(self.open, self.sized(mixed_program(), slim_mixed_program()))
    }
}

pub(crate) const OPTIONS: LoadOptions = LoadOptions {
    kv_budget: Some(192 << 20),
    host_budget: Some(100 << 20),
    max_context: 2048,
    max_sessions: 256,
    prefill_chunk: Some(700),
    threads: Some(3),
};

macro_rules! on_every_backend {
    ($($module:ident::$check:ident),+ $(,)?) => {
        mod cpu {
            use super::*;
            $(#[test]
            fn $check() {
                $module::$check(Subject::hardware(&|model| open_cpu(Isa::available()[0], model)));
            })+
        }

        #[cfg(feature = "cuda")]
        mod cuda {
            use super::*;
            $(#[test]
            #[ignore = "needs an NVIDIA GPU"]
            fn $check() {
                $module::$check(Subject {
                    has_fp8_inputs: true,
                    ..Subject::hardware(&|model| open_gpu(crate::Device::Cuda(0), model))
                });
            })+
        }

        #[cfg(feature = "wgpu")]
        mod wgpu {
            use super::*;
            $(#[test]
            fn $check() {
                $module::$check(Subject {
                    open: &|model| open_gpu(crate::Device::Wgpu, model),
                    is_slow: matches!(crate::wgpu::probe(), crate::device::ProbeResult::Software),
                    has_fp8_inputs: false,
                });
            })+
        }
    };
}

on_every_backend!(
    forward::agrees_with_the_reference,
    forward::chunked_prefill_does_not_change_a_bit,
    forward::batching_does_not_change_a_bit,
    forward::gemma_with_a_sink_is_right_and_exact,
    forward::gemma_with_int4_kv_is_right_and_exact,
    forward::qwen_experts_with_int8_kv_are_right_and_exact,
    forward::qwen_with_a_sink_and_int8_kv_is_right_and_exact,
    forward::delta_nets_are_right_and_exact,
    forward::sink_logits_and_biased_experts_are_right_and_exact,
    forward::quantised_weights_are_right_and_exact,
    forward::a_sequence_can_sample_after_each_of_its_tokens,
    forward::a_sequence_that_reads_nan_fails_alone,
    sharing::a_shared_prefix_does_not_change_a_bit,
    sampling::samples_follow_the_definition,
    sampling::samples_are_as_frequent_as_they_are_likely,
    sampling::a_mask_forbids_like_a_ban,
    sampling::a_fed_token_counts_like_a_known_one,
    transfer::moved_pages_give_the_same_bits,
    transfer::a_read_holds_only_the_positions_asked_for,
);

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_tiles_for_large_matrices_give_equal_bits() {
    let open = |model: &Model| open_gpu(crate::Device::Cuda(0), model);
    let subject = Subject::hardware(&open);
    let slim = vec![programs::slim_wide_program()];
    for program in subject.sized(wide_programs().into(), slim) {
        forward::check_chunks(
            &mut Harness::of(&open, program),
            subject.sized(forward::LEN, 170),
            &[&|_| 16, &|_| 31, &|_| 40, &|_| 100, &|_| 160],
        );
    }
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_kernels_for_chips_without_wgmma_are_right_and_exact_too() {
    crate::cuda::probe(0).unwrap();
    let open = |model: &Model| -> Box<dyn Backend> {
        Box::new(crate::cuda::CudaBackend::open_without_wgmma(model, &OPTIONS).unwrap())
    };
    forward::quantised_weights_are_right_and_exact(Subject::hardware(&open));
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn open_gpu(device: crate::Device, model: &Model) -> Box<dyn Backend> {
    crate::open(device, model, &OPTIONS, &|_, _| ()).unwrap()
}

fn open_cpu(isa: Isa, model: &Model) -> Box<dyn Backend> {
    Box::new(CpuBackend::open(isa, model, &OPTIONS, &|_, _| ()).unwrap())
}

#[test]
fn slower_instruction_sets_are_right_and_exact_too() {
    for isa in Isa::available().into_iter().skip(1) {
        let open = |model: &Model| open_cpu(isa, model);
        forward::agrees_with_the_reference(Subject::hardware(&open));
        forward::chunked_prefill_does_not_change_a_bit(Subject::hardware(&open));
        forward::quantised_weights_are_right_and_exact(Subject::hardware(&open));
    }
}
