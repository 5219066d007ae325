"""A convolution layer."""

import flax.linen as nn
from jax import Array
from jaxtyping import Float

from ieam_jax.kernels.convolution import convolution
from ieam_jax.kernels.epilogue import Outputs
from ieam_jax.models.initializers import kaiming_normal, torch_uniform


class Convolution(nn.Module):
    """Pads by half the kernel's size, and computes in the dtype of its input."""

    features: int
    kernel_size: int
    stride: int = 1
    use_bias: bool = True

    @nn.compact
    def compute_with_moments(
        self, images: Float[Array, "batch height width channels"], pool_signs: Array | None = None
    ) -> Outputs:
        shape = self.kernel_size, self.kernel_size, images.shape[-1], self.features
        kernel = self.param("kernel", kaiming_normal, shape)
        init_bias = torch_uniform(self.kernel_size**2 * images.shape[-1])
        bias = self.param("bias", init_bias, shape[-1:]) if self.use_bias else None
        return convolution(images, kernel, bias, pool_signs, stride=self.stride)
