//! Builds each kernel once, and binds it to its buffers once, so that a step only records dispatches.

use std::collections::HashMap;

use super::adapter::Gpu;
use super::kernels::{Kernel, Shader};
use super::memory::Buffer;
use crate::Error;

#[derive(Default)]
pub(super) struct Pipelines(pub HashMap<Kernel, wgpu::ComputePipeline>);

/// A kernel with its buffers.
pub(super) struct Bound {
    pipeline: wgpu::ComputePipeline,
    group: wgpu::BindGroup,
}

impl Bound {
    pub fn dispatch(&self, pass: &mut wgpu::ComputePass<'_>, [x, y]: [usize; 2]) {
        if x > 0 && y > 0 {
            pass.set_pipeline(&self.pipeline);
            pass.set_bind_group(0, &self.group, &[]);
            pass.dispatch_workgroups(x as u32, y as u32, 1);
        }
    }
}

impl Pipelines {
    pub fn bind<'a>(
        &mut self,
        gpu: &Gpu,
        kernel: Kernel,
        buffers: impl IntoIterator<Item = &'a Buffer>,
    ) -> Result<Bound, Error> {
        let pipeline = match self.0.get(&kernel) {
            Some(pipeline) => pipeline.clone(),
            None => gpu.guard(|| Ok(build(&gpu.device, kernel.shader()?)))?,
        };
        self.0.insert(kernel, pipeline.clone());
        let entry = |(binding, buffer): (u32, &'a Buffer)| {
            let size = wgpu::BufferSize::new(buffer.bytes as u64);
            let resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer: &buffer.raw,
                offset: 0,
                size,
            });
            wgpu::BindGroupEntry { binding, resource }
        };
        let entries: Vec<_> = (0..).zip(buffers).map(entry).collect();
        let layout = pipeline.get_bind_group_layout(0);
        let request = wgpu::BindGroupDescriptor {
            label: None,
            layout: &layout,
            entries: &entries,
        };
        Ok(Bound {
            group: gpu.guard(|| Ok(gpu.device.create_bind_group(&request)))?,
            pipeline,
        })
    }
}

fn build(device: &wgpu::Device, Shader { source, writes }: Shader) -> wgpu::ComputePipeline {
    let entry = |(binding, writes): (u32, bool)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only: !writes },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    };
    let entries: Vec<_> = (0..).zip(writes).map(entry).collect();
    let group = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    });
    let layout = wgpu::PipelineLayoutDescriptor {
        label: None,
        bind_group_layouts: &[Some(&group)],
        immediate_size: 0,
    };
    let module = wgpu::ShaderModuleDescriptor {
        label: None,
        source: wgpu::ShaderSource::Wgsl(source.into()),
    };
    // SAFETY: every step and transfer is checked against the capacity that the buffers were sized
    // for, which keeps each index inside its array, and every loop is bounded by those sizes.
    let module = unsafe {
        device.create_shader_module_trusted(module, wgpu::ShaderRuntimeChecks::unchecked())
    };
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: Some(&device.create_pipeline_layout(&layout)),
        module: &module,
        entry_point: Some(Kernel::ENTRY),
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: None,
    })
}
