"""Images as data URLs, so that a page needs no other file."""

import base64
import io

from PIL import Image

from ieam_jax.data import images

THUMBNAIL_SIZE = 200
_JPEG_QUALITY = 75


def create_data_url(subtype: str, content: bytes) -> str:
    return f"data:image/{subtype};base64,{base64.b64encode(content).decode()}"


def embed_image(image: Image.Image) -> str:
    content = io.BytesIO()
    # Pillow would copy a JPEG's comment, which can be large or private.
    image.save(content, "JPEG", quality=_JPEG_QUALITY, optimize=True, comment=b"")
    return create_data_url("jpeg", content.getvalue())


def embed_thumbnail(encoded: bytes, decoding_version: int = 2, size: int = THUMBNAIL_SIZE) -> str:
    """The whole image, in its own aspect ratio."""

    def downscale(image: Image.Image) -> Image.Image:
        image.thumbnail((size, size))
        return image

    return embed_image(images.decode_rgb(encoded, size, decoding_version, resize_fn=downscale))
