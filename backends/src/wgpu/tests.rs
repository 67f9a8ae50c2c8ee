//! What is particular to wgpu: Metal's language, small bindings, one memory, and a lost device.

use std::collections::HashSet;

use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::WgpuBackend;
use super::adapter::{Gpu, MATRIX_WORKGROUP_BYTES, WORKGROUP_BYTES};
use super::gpu_memory::GpuMemory;
use super::kernels::{Kernel, Output};
use super::launches::{Launches, TARGET};
use super::limits::Limits;
use super::load::{budget, keep_exact_builds, keep_if_exact};
use super::memory::Allocator;
use super::pipelines::Pipelines;
use super::readback::Readback;
use super::stream::Stream;
use super::tiling::{TileSize, Tiling};
use crate::backend::Checked;
use crate::budget::Ram;
use crate::conformance::harness::Harness;
use crate::conformance::{OPTIONS, mixed_program, quantized_programs, varied_programs};
use crate::plan::Plan;
use crate::{
    Dispatch, Error, Input, LoadOptions, Model, SamplingParams, Step, StreamId, Transfer,
    WorkspaceId,
};

const SMALL: Limits = Limits {
    binding_bytes: 256 << 10,
    banks: 8,
};
const SMALL_OPTIONS: LoadOptions = LoadOptions {
    kv_budget: Some(2 << 20),
    prefill_chunk: Some(50),
    ..OPTIONS
};

const ROOMY: Limits = Limits {
    binding_bytes: 1 << 30,
    ..SMALL
};

/// Loads a model within the shared device's own limits.
fn load(model: &Model, tiling: Tiling) -> Checked<WgpuBackend> {
    let gpu = Gpu::shared().unwrap();
    let limits = Limits::of(&gpu.device.limits());
    WgpuBackend::load(gpu, limits, tiling, model, &OPTIONS, &|_, _| ()).unwrap()
}

/// The kernels of every kind of program.
fn kernels(limits: Limits, tiling: Tiling) -> HashSet<Kernel> {
    let programs = varied_programs()
        .into_iter()
        .chain(quantized_programs())
        .map(|(_, program)| program)
        .chain([mixed_program()]);
    let mut kernels = HashSet::from([Kernel::Echo]);
    for program in programs {
        let plan = Plan::new(&program, TARGET).unwrap();
        let pool = limits.pool(&program, 100);
        let launches = Launches::new(&program, &plan, limits, tiling, pool).unwrap();
        kernels.extend(launches.forward.iter().map(|launch| launch.kernel));
        kernels.extend(launches.page_copies);
        kernels.insert(launches.sample);
    }
    kernels
}

/// Checks that a kernel is valid with these capabilities alone, and with so much workgroup memory.
fn validate(
    kernel: Kernel,
    capabilities: Capabilities,
    most_bytes: u32,
) -> (naga::Module, naga::valid::ModuleInfo) {
    let source = kernel.shader().unwrap().source;
    let module = naga::front::wgsl::parse_str(&source)
        .unwrap_or_else(|e| panic!("{}", e.emit_to_string(&source)));
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    let info = info.unwrap_or_else(|e| panic!("{}", e.emit_to_string(&source)));
    let variables = module.global_variables.iter().map(|(_, variable)| variable);
    let shared = variables.filter(|variable| variable.space == naga::AddressSpace::WorkGroup);
    let bytes: u32 = shared
        .map(|variable| module.types[variable.ty].inner.size(module.to_ctx()))
        .sum();
    assert!(bytes <= most_bytes, "{kernel:?} takes {bytes} bytes");
    (module, info)
}

#[test]
fn every_kernel_translates_to_metal_and_fits_an_apple_gpu() {
    for kernel in &kernels(SMALL, Tiling::SMALL_GPU) | &kernels(ROOMY, Tiling::NVIDIA) {
        // Without the capabilities for them, f16, f64 and subgroup operations are refused.
        let (module, info) = validate(kernel, Capabilities::SHADER_INT64, WORKGROUP_BYTES);
        let options = naga::back::msl::Options {
            lang_version: (2, 3),
            ..Default::default()
        };
        let (metal, entries) =
            naga::back::msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(
            entries.entry_point_names[0].is_ok() && metal.contains("kernel void"),
            "{kernel:?}"
        );
    }
}

#[test]
fn every_linear_on_matrix_cores_is_valid_and_fits() {
    let capabilities = Capabilities::SHADER_FLOAT16
        | Capabilities::COOPERATIVE_MATRIX
        | Capabilities::SUBGROUP
        | Capabilities::SUBGROUP_BARRIER;
    for kernel in kernels(ROOMY, Tiling::MATRIX_CORES) {
        if matches!(kernel, Kernel::Linear(_) | Kernel::Narrow(_)) {
            validate(kernel, capabilities, MATRIX_WORKGROUP_BYTES);
        }
    }
}

#[test]
fn every_build_of_the_kernels_gives_the_same_bits() {
    let [(_, gemma), _, (_, experts), _] = varied_programs();
    let (_, quantized) = quantized_programs().remove(0);
    for (program, tiling) in [
        (gemma, Tiling::SMALL_GPU),
        (experts, Tiling::NVIDIA),
        (quantized, Tiling::NVIDIA),
    ] {
        let mut backend = keep_exact_builds(load(&Model::random(program), tiling)).unwrap();
        assert_eq!(backend.executor_mut().loaded.tiling.only, None);
    }
}

#[test]
#[ignore = "needs a GPU with matrix cores"]
fn matrix_cores_are_used_only_if_every_build_gives_the_same_bits() {
    for (name, program) in varied_programs() {
        let backend = load(&Model::random(program), Tiling::MATRIX_CORES);
        assert!(keep_if_exact(Ok(backend)).unwrap().is_some(), "{name}");
    }
    let faulty = with_a_faulty_build(Tiling::MATRIX_CORES);
    assert!(keep_if_exact(Ok(faulty)).unwrap().is_none());
}

#[test]
fn tiles_give_the_plain_bits_past_a_window_with_a_sink() {
    let [(_, gemma), ..] = varied_programs();
    let samples = [None, Some(TileSize::PLAIN)].map(|only| {
        let tiling = Tiling {
            only,
            ..Tiling::SMALL_GPU
        };
        let mut harness = Harness::of(&|model| Box::new(load(model, tiling)), gemma.clone());
        let session = harness.session(0, 190);
        [(0, 45), (45, 150), (150, 189), (189, 190)]
            .map(|(start, end)| harness.compute(&session, start, end))
    });
    assert_eq!(samples[0], samples[1]);
}

/// A back end whose tiled build has lost one of its linears to another build.
fn with_a_faulty_build(tiling: Tiling) -> Checked<WgpuBackend> {
    let [_, _, _, (_, program)] = varied_programs();
    let mut backend = load(&Model::random(program), tiling);
    let launches = &mut backend.executor_mut().loaded.launches.forward;
    let residual = launches.iter_mut().filter(|launch| matches!(launch.kernel, Kernel::Linear(linear) if linear.output == Output::Residual));
    let mut builds = residual.filter_map(|launch| launch.build.as_mut());
    builds.find(|(_, size)| *size == TileSize::Tiled).unwrap().1 = TileSize::Eight;
    backend
}

#[test]
fn a_build_with_other_bits_leaves_only_the_plain_one() {
    let mut backend = keep_exact_builds(with_a_faulty_build(Tiling::SMALL_GPU)).unwrap();
    assert_eq!(
        backend.executor_mut().loaded.tiling.only,
        Some(TileSize::PLAIN)
    );
}

#[test]
fn shards_and_banks_change_no_bit() {
    // The embedding, and the experts' first matrix.
    check_pieces(mixed_program(), 0, (3, 8));
    let [_, _, (_, experts), _] = varied_programs();
    check_pieces(experts, 4, (3, 4));
}

fn check_pieces(program: crate::Program, matrix: usize, expected: (usize, usize)) {
    let outcomes = [None, Some(SMALL)].map(|limits| {
        let open = |model: &Model| -> Box<dyn crate::Backend> {
            let gpu = Gpu::shared().unwrap();
            let used = limits.unwrap_or(Limits::of(&gpu.device.limits()));
            let mut backend = WgpuBackend::load(
                gpu,
                used,
                Tiling::SMALL_GPU,
                model,
                &SMALL_OPTIONS,
                &|_, _| (),
            )
            .unwrap();
            let pieces = (
                backend.executor_mut().loaded.matrices[matrix].len(),
                backend.executor_mut().loaded.kv_banks[0].len(),
            );
            assert_eq!(pieces, if limits.is_some() { expected } else { (1, 1) });
            Box::new(backend)
        };
        let mut harness = Harness::of(&open, program.clone());
        let first = harness.session(0, 200);
        let second = harness.session(1, 200);
        let mut samples: Vec<_> = (0..3)
            .map(|chunk| harness.compute(&first, 50 * chunk, 50 * chunk + 50))
            .collect();
        let pairs = first
            .pages()
            .zip(second.pages())
            .map(|((.., from), (.., to))| (from, to));
        harness.transfer(Transfer::Copy(pairs.collect()));
        samples.push(harness.compute(&second, 150, 200));
        samples
    });
    assert_eq!(outcomes[0], outcomes[1]);
}

#[test]
fn what_the_bindings_cannot_hold_is_refused() {
    let model = Model::random(mixed_program());
    for (options, cure) in [
        (
            LoadOptions {
                kv_budget: Some(3 << 20),
                ..SMALL_OPTIONS
            },
            "lower --kv-budget",
        ),
        (
            LoadOptions {
                prefill_chunk: Some(700),
                ..SMALL_OPTIONS
            },
            "lower --prefill-chunk",
        ),
    ] {
        let refusal = WgpuBackend::load(
            Gpu::shared().unwrap(),
            SMALL,
            Tiling::SMALL_GPU,
            &model,
            &options,
            &|_, _| (),
        )
        .err()
        .unwrap();
        assert!(refusal.to_string().contains(cure), "{refusal}");
    }
}

#[test]
fn in_one_memory_parked_kv_comes_out_of_the_same_room() {
    let program = mixed_program();
    let page = program.kv.page_bytes() as u64;
    let weights = program.weight_bytes();
    let pages = |kv_budget, host_budget, own_bytes: Option<u64>, available| {
        let options = LoadOptions {
            kv_budget,
            host_budget,
            ..OPTIONS
        };
        budget(
            &program,
            &options,
            0,
            GpuMemory {
                free_bytes: own_bytes,
                is_shared: own_bytes.is_none(),
            },
            Ram {
                total: 1 << 40,
                available,
            },
        )
        .map_err(|refusal| refusal.to_string())
    };
    let room = weights + 1000 * page;
    assert_eq!(pages(None, None, None, room), Ok((450, 0)));
    assert_eq!(pages(None, Some(400 * page), None, room), Ok((270, 400)));
    assert_eq!(
        pages(Some(600 * page), Some(400 * page), None, room),
        Ok((600, 400))
    );
    assert!(
        pages(Some(601 * page), Some(400 * page), None, room)
            .unwrap_err()
            .contains("lower --kv-budget")
    );
    assert_eq!(
        pages(Some(1000 * page), Some(400 * page), Some(room), room),
        Ok((1000, 400))
    );
    assert!(
        pages(None, None, Some(weights - 1), room)
            .unwrap_err()
            .ends_with("MiB) or a smaller model")
    );
}

#[test]
fn a_working_set_counts_in_place_of_available_memory() {
    let program = mixed_program();
    let working_set = GpuMemory {
        free_bytes: Some(program.weight_bytes() + 1000 * program.kv.page_bytes() as u64),
        is_shared: true,
    };
    let options = LoadOptions {
        kv_budget: None,
        host_budget: None,
        ..OPTIONS
    };
    for available in [0, 1 << 40] {
        let ram = Ram {
            total: 1 << 40,
            available,
        };
        assert_eq!(
            budget(&program, &options, 0, working_set, ram).unwrap(),
            (450, 0)
        );
    }
}

#[test]
fn a_lost_device_fails_steps_and_transfers() {
    let gpu = Gpu::open().unwrap();
    let limits = Limits::of(&gpu.device.limits());
    let load = |model: &Model| {
        WgpuBackend::load(
            gpu.clone(),
            limits,
            Tiling::SMALL_GPU,
            model,
            &SMALL_OPTIONS,
            &|_, _| (),
        )
    };
    let mut harness = Harness::of(&|model| Box::new(load(model).unwrap()), mixed_program());
    let session = harness.session(0, 20);
    let params = SamplingParams::default();
    harness.compute(&session, 0, 10);
    gpu.device.destroy();

    let sequences = vec![session.sequence(10, Input::LastSampled, &params, &[])];
    let submitted = harness.backend.submit(&Step {
        workspace: WorkspaceId(0),
        dispatch: Dispatch::Serial,
        sequences,
    });
    assert!(matches!(
        submitted.and_then(|()| harness.backend.collect()),
        Err(Error::DeviceFailed(_))
    ));
    let pages: Vec<_> = harness
        .session(1, 20)
        .pages()
        .map(|(.., page)| page)
        .collect();
    harness
        .backend
        .transfer(StreamId(1), Transfer::Copy(vec![(pages[0], pages[1])]))
        .unwrap();
    let ended = std::iter::repeat_with(|| harness.backend.transferred())
        .flatten()
        .next()
        .unwrap();
    assert!(matches!(ended.outcome, Err(Error::DeviceFailed(_))));
    assert!(matches!(load(&harness.model), Err(Error::DeviceFailed(_))));
}

#[test]
fn work_that_ends_without_having_run_loses_the_device() {
    let gpu = Gpu::open().unwrap();
    let limits = Limits::of(&gpu.device.limits());
    let open = |model: &Model| -> Box<dyn crate::Backend> {
        let tiling = Tiling::of(&gpu.info);
        let mut backend = WgpuBackend::load(
            gpu.clone(),
            limits,
            tiling,
            model,
            &SMALL_OPTIONS,
            &|_, _| (),
        )
        .unwrap();
        // The first workspace's serial number no longer gets through, as when Metal abandons a command buffer.
        let [first, second, ..] = &mut backend.executor_mut().workspaces[..] else {
            unreachable!("there are at least two workspaces")
        };
        std::mem::swap(&mut first.readback.echo, &mut second.readback.echo);
        Box::new(backend)
    };
    let mut harness = Harness::of(&open, mixed_program());
    let session = harness.session(0, 20);
    let params = SamplingParams::default();
    harness.submit(
        0,
        vec![session.sequence(0, Input::Tokens(&[1, 2]), &params, &[])],
    );
    let failure = harness.backend.collect().unwrap_err();
    assert!(
        failure.to_string().contains("a command buffer failed"),
        "{failure}"
    );
    assert!(matches!(gpu.check(), Err(Error::DeviceFailed(_))));
}

#[test]
fn a_stream_signals_its_own_work_in_order() {
    let allocator = Allocator::new(Gpu::shared().unwrap());
    let gpu = &allocator.gpu;
    let mut pipelines = Pipelines::default();
    let mut streams = [Stream::default(), Stream::default()];
    let mut submitted = Vec::new();
    for (value, stream) in [(7_u32, 0), (8, 1), (9, 0)] {
        let results = allocator.upload(&[value]).unwrap();
        let mut readback = Readback::new(&allocator, &mut pipelines, 4).unwrap();
        readback.record(gpu, streams[stream].encoder(gpu), |_| (), &results, 4);
        streams[stream].submit(gpu, &readback);
        submitted.push((readback, results));
    }
    // Work that a stream has recorded but not submitted holds up no wait.
    streams[1].encoder(gpu);
    for (stream, index, value) in [(1, 1, 8), (0, 0, 7), (0, 2, 9)] {
        assert!(streams[stream].wait(gpu, std::time::Duration::MAX).unwrap());
        streams[stream].retire();
        let read = submitted[index].0.read(gpu, |bytes| bytes[0]);
        assert_eq!(read.unwrap(), value);
    }
}
