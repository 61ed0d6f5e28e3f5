//! The portable path of `fulmen::ops` against the CPU's kernels.

use fulmen::ops;
use fulmen::prelude::*;

use crate::support::{numbers, steady};
use crate::trainer;

type Activation = fn(Tensor<1>) -> Tensor<1>;

#[test]
fn activations_and_their_gradients_are_the_cpus() -> Result<()> {
    let wgpu = trainer().max_steps(1).build()?.fit(steady(), numbers(1))?.model.a.val().device();
    let look_up = |table: Tensor<1>| {
        let tokens = Tensor::from_data([[4, 0, 4, 10]], &table.device());
        ops::embedding(table.reshape([11, 3]), tokens, Some(0)).flatten(0, 2)
    };
    let activations: [(_, Activation); 5] = [
        ("gelu", ops::gelu),
        ("gelu_tanh", ops::gelu_tanh),
        ("swiglu", |x| ops::swiglu(x.clone(), x)),
        ("relu", ops::relu),
        ("embedding", look_up),
    ];
    let inputs: [f32; 33] = std::array::from_fn(|index| index as f32 / 4.0 - 4.0);
    for (name, activation) in activations {
        let [got, expected] = [wgpu.clone(), Device::flex()].map(|device| {
            let x = Tensor::<1>::from_floats(inputs, &device.without_autodiff().autodiff()).require_grad();
            let y = activation(x.clone());
            let gradient = x.grad(&y.clone().sum().backward()).unwrap();
            [y, gradient].map(|tensor| tensor.try_into_vec_as::<f32>().unwrap()).concat()
        });
        for (got, expected) in got.into_iter().zip(expected) {
            assert!((got - expected).abs() < 1e-5, "{name}: {got} on wgpu, and {expected} on the CPU");
        }
    }
    Ok(())
}
