//! The matrix of a linear map, in the forms that a model may hold it.

use burn::module::Param;
use burn::tensor::{DType, Tensor};
use fulmen_autodiff::internal::Intercept;

/// The `[inputs, outputs]` matrix of a linear map, made from a tensor or a parameter.
///
/// Pass the parameter and not its `val()`, so that a LoRA adapter is never merged into a dense matrix and a
/// quantized base stays quantized until the product. Any other reparameterization goes through `val()`.
#[derive(Clone, Debug)]
pub struct Weight {
    pub(super) base: Factor,
    pub(super) adapter: Option<Adapter>,
}

/// It adds `scale · down · up` to the base.
#[derive(Clone, Debug)]
pub(super) struct Adapter {
    pub(super) down: Factor,
    pub(super) up: Factor,
    pub(super) scale: f64,
}

/// The right factor of a product. The transposition stays out of the graph, so that a kernel can give the gradient
/// in the stored layout.
#[derive(Clone, Debug)]
pub(crate) struct Factor {
    pub(crate) stored: Tensor<2>,
    pub(crate) is_transposed: bool,
}

impl Weight {
    /// For a matrix that is stored as `[outputs, inputs]`, such as a tied embedding.
    #[must_use]
    pub fn transposed(self) -> Self {
        let transpose =
            |Adapter { down, up, scale }| Adapter { down: up.transposed(), up: down.transposed(), scale };
        Self { base: self.base.transposed(), adapter: self.adapter.map(transpose) }
    }

    /// Checks the shapes of the map's other arguments.
    #[track_caller]
    pub(super) fn check(&self, op: &str, x: &[usize], bias: Option<&Tensor<1>>) {
        let shape @ [inputs, outputs] = self.base.dims();
        assert!(
            x.last() == Some(&inputs),
            "{op}: an input of shape {x:?} does not fit a weight whose [inputs, outputs] are {shape:?}"
        );
        super::check_bias(op, bias, outputs, &shape);
        if let Some(Adapter { down, up, .. }) = &self.adapter {
            let (down, up) = (down.dims(), up.dims());
            assert!(
                [down[0], up[1]] == shape && down[1] == up[0],
                "{op}: LoRA factors of shapes {down:?} and {up:?} do not fit a weight of shape {shape:?}"
            );
        }
    }
}

impl From<Tensor<2>> for Weight {
    fn from(matrix: Tensor<2>) -> Self {
        Self { base: Factor::new(matrix), adapter: None }
    }
}

impl From<&Param<Tensor<2>>> for Weight {
    fn from(parameter: &Param<Tensor<2>>) -> Self {
        let (base, lora) = match (parameter.reparameterization(), parameter.adapter()) {
            (Some(own @ Intercept { adapter: Some(lora), .. }), _) => (own.base(parameter.base()), lora),
            (_, Some(lora)) => (parameter.base(), lora),
            _ => return parameter.val().into(),
        };
        let [down, up] = [&lora.a, &lora.b].map(|factor| Factor::new(factor.val()));
        Self { base: Factor::new(base), adapter: Some(Adapter { down, up, scale: lora.scale }) }
    }
}

impl Factor {
    pub(crate) fn new(stored: Tensor<2>) -> Self {
        Self { stored, is_transposed: false }
    }

    pub(super) fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    pub(crate) fn dims(&self) -> [usize; 2] {
        let [rows, columns] = self.stored.dims();
        if self.is_transposed { [columns, rows] } else { [rows, columns] }
    }

    pub(super) fn into_tensor(self) -> Tensor<2> {
        if self.is_transposed { self.stored.transpose() } else { self.stored }
    }

    pub(super) fn is_quantized(&self) -> bool {
        matches!(self.stored.dtype(), DType::QFloat(_))
    }

    pub(super) fn convert(self, dtype: DType) -> Self {
        Self { stored: super::convert(self.stored, dtype), ..self }
    }
}
