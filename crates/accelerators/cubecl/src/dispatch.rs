//! Queues a fused operation among burn's own, and picks its kernels when its turn comes.

use std::sync::Arc;

use burn::backend::{BackendTensor, DispatchDevice, DispatchKindConversion, DispatchTensor};
use burn::tensor::{Device, StreamId, Tensor};
use burn_backend::ExecutionError;
use burn_cubecl::fusion::{CubeFusionHandle, FusionCubeRuntime};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeBackend, CubeDevice};
use burn_fusion::client::GlobalFusionClient;
use burn_fusion::stream::Operation;
use burn_ir::{CustomOpIr, HandleContainer, OperationIr, TensorIr};
use fulmen_fused::{Kernels, Layer, Op, Operands, Spec};

use crate::launch::Gpu;
use crate::{activation, attention, batch_norm, cross_entropy, dropout, flat, norm, rotary, sums, update};

/// The kernels count elements in 32 bits, with room for a last step beyond the end.
const MOST_ELEMENTS: usize = 1 << 31;

/// Copies a float tensor to a device.
type Receive = fn(Tensor<1>, &Device) -> Tensor<1>;

/// Gives `device` these kernels. It must be one of CubeCL's.
pub fn register(device: &Device, receive: Receive) {
    let DispatchDevice::Cube(cube) = device.as_dispatch() else { panic!("{device:?} is not CubeCL's") };
    let kernels =
        CubeKernels { queue: burn_fusion::get_client::<CubeBackend>(cube), gpu: Gpu::new(cube), receive };
    fulmen_fused::register(device, Some(Arc::new(kernels)));
}

struct CubeKernels {
    queue: GlobalFusionClient<FusionCubeRuntime>,
    gpu: Gpu,
    receive: Receive,
}

impl Kernels for CubeKernels {
    fn has(&self, layer: &Layer, inputs: &[Spec]) -> bool {
        let has_kernel = match layer {
            Layer::Linear { .. } | Layer::Embedding { .. } => false,
            Layer::Attention(_) => attention::tile_for(&self.gpu, inputs[0].shape[3]).is_some(),
            _ => true,
        };
        has_kernel && inputs.iter().all(|input| input.shape.num_elements() <= MOST_ELEMENTS)
    }

    fn call(&self, op: Op, inputs: Operands<DispatchTensor>, outputs: Operands<Spec>) -> Operands<Tensor<1>> {
        let input = |tensor| match <DispatchTensor as DispatchKindConversion<Cube>>::try_into_backend(tensor)
        {
            Ok(BackendTensor::Float(it) | BackendTensor::Int(it) | BackendTensor::Bool(it)) => it.into_ir(),
            _ => panic!("the inputs of {op:?} are on different devices"),
        };
        let output = |Spec { shape, dtype }| TensorIr::uninit(self.queue.create_empty_handle(), shape, dtype);
        let inputs: Operands<_> = inputs.into_iter().map(|tensor| tensor.map(input)).collect();
        let outputs: Operands<_> = outputs.into_iter().map(|spec| spec.map(output)).collect();

        let present = |operands: &Operands<TensorIr>| Vec::from_iter(operands.iter().flatten().cloned());
        let description =
            OperationIr::Custom(CustomOpIr::new("fulmen", &present(&inputs), &present(&outputs)));
        let is_present: Vec<_> = outputs.iter().map(Option::is_some).collect();
        let call = Call { op, device: self.queue.device().clone(), inputs, outputs };
        let mut tensors = self.queue.register(StreamId::current(), description, call).into_iter();
        let tensors = is_present.into_iter().map(|is_present| is_present.then(|| tensors.next()).flatten());
        tensors.map(|tensor| tensor.map(Tensor::from_primitive::<Cube>)).collect()
    }

    fn gives_views(&self) -> bool {
        true
    }

    fn receive(&self, tensor: Tensor<1>, device: &Device) -> Tensor<1> {
        (self.receive)(tensor, device)
    }
}

#[derive(Debug)]
struct Call {
    op: Op,
    device: CubeDevice,
    inputs: Operands<TensorIr>,
    outputs: Operands<TensorIr>,
}

impl Operation<FusionCubeRuntime> for Call {
    fn execute(&self, handles: &mut HandleContainer<CubeFusionHandle>) -> Result<(), ExecutionError> {
        // The backend has one kind of tensor for floats, integers and masks.
        let inputs =
            self.inputs.iter().map(|input| Some(handles.get_float_tensor::<CubeBackend>(input.as_ref()?)));
        let spec = |output: &TensorIr| Spec::new(output.shape.clone(), output.dtype);
        let specs = self.outputs.iter().map(|output| output.as_ref().map(spec)).collect();
        let results = run(&Gpu::new(&self.device), &self.op, inputs.collect(), specs);
        for (output, result) in self.outputs.iter().zip(results) {
            if let Some(output) = output {
                handles.register_float_tensor::<CubeBackend>(&output.id, result.expect("it is wanted"));
            }
        }
        Ok(())
    }
}

/// It may give outputs that are not wanted.
fn run(gpu: &Gpu, op: &Op, inputs: Operands<CubeTensor>, outputs: Operands<Spec>) -> Operands<CubeTensor> {
    let all = |outputs: Operands<Spec>| Vec::from_iter(outputs.into_iter().flatten());
    match op {
        Op::Forward(layer) => match *layer {
            Layer::Activation(kind) => activation::forward(gpu, kind, inputs),
            Layer::Norm(settings) => norm::forward(gpu, settings, inputs),
            Layer::Rotary { theta } => rotary::forward(gpu, theta, inputs),
            Layer::Dropout { probability } => dropout::forward(gpu, probability, inputs),
            Layer::Attention(settings) => attention::forward(gpu, settings, inputs),
            Layer::CrossEntropy(settings) => cross_entropy::forward(gpu, settings, inputs),
            Layer::BatchNorm(settings) => batch_norm::forward(gpu, settings, inputs),
            Layer::Linear { .. } | Layer::Embedding { .. } => unreachable!("burn's own serve"),
        },
        Op::Backward(layer) => {
            let wanted: Vec<_> = outputs.iter().map(Option::is_some).collect();
            match *layer {
                Layer::Activation(kind) => activation::backward(gpu, kind, inputs),
                Layer::Norm(settings) => norm::backward(gpu, settings, inputs, &wanted),
                Layer::Rotary { theta } => rotary::backward(gpu, theta, inputs),
                Layer::Dropout { probability } => dropout::backward(gpu, probability, inputs),
                Layer::Attention(settings) => attention::backward(gpu, settings, inputs),
                Layer::CrossEntropy(settings) => cross_entropy::backward(gpu, settings, inputs, &wanted),
                Layer::BatchNorm(settings) => batch_norm::backward(gpu, settings, inputs, &wanted),
                Layer::Linear { .. } | Layer::Embedding { .. } => unreachable!("burn's own serve"),
            }
        }
        Op::Cast => flat::cast(gpu, inputs, &all(outputs)),
        Op::Zeros => flat::cast(gpu, vec![None; outputs.len()], &all(outputs)),
        Op::Join => vec![Some(flat::join(gpu, inputs, &all(outputs)[0]))],
        Op::Split => flat::split(inputs, &all(outputs)),
        Op::Accumulate => flat::accumulate(gpu, inputs, &all(outputs)),
        Op::Sums { of_squares } => vec![Some(sums::sums(gpu, inputs, *of_squares))],
        Op::Update(settings) => update::update(gpu, settings, inputs),
    }
}
