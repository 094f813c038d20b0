"""The colour space that AV1 and HEVC state in their own headers, by ITU-T H.273's numbers.

The decoders of AVIF and HEIC read it, but do not pass it on. The names in comments are those of
the AV1 specification, section 5.5, and of ITU-T H.265, section 7.3.
"""

from contextlib import suppress

Codes = tuple[int, int]  # the primaries and the transfer curve

LONGEST_HEADER = 4096  # bytes
_SEQUENCE_HEADER, _PARAMETER_SET = 1, 33  # AV1's and HEVC's numbers for these units


class _Bits:
    """Raises `EOFError` past the end, which also ends every loop over a false count."""

    def __init__(self, data: bytes) -> None:
        self._value, self._left = int.from_bytes(data), 8 * len(data)

    def take(self, count: int = 1) -> int:
        if count > self._left:
            raise EOFError
        self._left -= count
        taken, self._value = divmod(self._value, 1 << self._left)
        return taken

    def golomb(self, times: int = 1) -> int:
        """The last of so many exponential Golomb codes."""
        value = 0
        for _ in range(times):
            value = self.take(2 * (self._left - self._value.bit_length()) + 1) - 1
        return value


def av1_colours(units: bytes) -> Codes | None:
    bits = _Bits(units[:LONGEST_HEADER])
    with suppress(EOFError):
        while True:
            header, size = bits.take(8), 0
            bits.take(8 if header & 4 else 0)
            for shift in range(0, 56 if header & 2 else 0, 7):
                size |= ((byte := bits.take(8)) & 127) << shift
                if byte < 128:
                    break
            if header >> 3 == _SEQUENCE_HEADER:
                return _av1_sequence(bits)
            bits.take(8 * size)
    return None


def _av1_sequence(bits: _Bits) -> Codes | None:
    profile, _, reduced = bits.take(3), bits.take(), bits.take()
    if reduced:
        bits.take(5)
    else:
        _skip_operating_points(bits)
    bits.take(bits.take(4) + bits.take(4) + 2)  # the largest width and height
    if not reduced and bits.take():  # frame_id_numbers_present_flag
        bits.take(7)
    bits.take(3)
    if not reduced:
        bits.take(4)
        order_hints = bits.take()
        bits.take(2 * order_hints)
        if (bits.take() or bits.take()) and not bits.take():  # screen content tools, integer_mv
            bits.take()
        bits.take(3 * order_hints)
    bits.take(3)
    if bits.take() and profile == 2:  # high_bitdepth
        bits.take()
    bits.take(profile != 1)  # mono_chrome
    return (bits.take(8), bits.take(8)) if bits.take() else None


def _skip_operating_points(bits: _Bits) -> None:
    delay_length = 0
    if bits.take():  # timing_info_present_flag
        bits.take(64)
        bits.golomb(bits.take())
        if bits.take():  # decoder_model_info_present_flag
            delay_length = bits.take(5) + 1
            bits.take(42)
    display_delays = bits.take()
    for _ in range(bits.take(5) + 1):
        bits.take(12)
        bits.take(bits.take(5) > 7)  # the level, and its tier
        if delay_length and bits.take():
            bits.take(2 * delay_length + 1)
        if display_delays and bits.take():
            bits.take(4)


def hevc_colours(configuration: bytes) -> Codes | None:
    """From the content of an hvcC box."""
    bits = _Bits(configuration[22:LONGEST_HEADER])
    with suppress(EOFError):
        for _ in range(bits.take(8)):
            kind = bits.take(8) & 63
            for _ in range(bits.take(16)):
                size = bits.take(16)
                unit = bits.take(8 * size).to_bytes(size)
                if kind == _PARAMETER_SET:
                    return _hevc_sequence(_Bits(unit[2:].replace(b"\0\0\3", b"\0\0")))
    return None


def _hevc_sequence(bits: _Bits) -> Codes | None:
    sub_layers = bits.take(8) >> 1 & 7
    bits.take(96)  # profile_tier_level
    sub_levels = sum(88 * bits.take() + 8 * bits.take() for _ in range(sub_layers))
    bits.take(sub_levels + 2 * (-sub_layers % 8))
    bits.take(bits.golomb(2) == 3)  # chroma_format_idc
    bits.golomb(2)
    bits.golomb(4 * bits.take())  # the conformance window
    order_length = bits.golomb(3) + 4
    bits.golomb(3 * (1 + sub_layers * bits.take()) + 6)
    if bits.take() and bits.take():
        _skip_scaling_lists(bits)
    bits.take(2)
    if bits.take():  # pcm_enabled_flag
        bits.take(8)
        bits.golomb(2)
        bits.take()
    _skip_reference_sets(bits)
    if bits.take():  # long_term_ref_pics_present_flag
        bits.take(bits.golomb() * (order_length + 1))
    if not bits.take(3) & 1:  # vui_parameters_present_flag
        return None
    if bits.take() and bits.take(8) == 255:  # aspect_ratio_idc
        bits.take(32)
    bits.take(bits.take())  # overscan
    described = bits.take() and bits.take(5) & 1  # colour_description_present_flag
    return (bits.take(8), bits.take(8)) if described else None


def _skip_scaling_lists(bits: _Bits) -> None:
    for lists, values in ((6, 16), (6, 64), (6, 65), (2, 65)):
        for _ in range(lists):
            bits.golomb(values if bits.take() else 1)


def _skip_reference_sets(bits: _Bits) -> None:
    pictures = 0
    for number in range(bits.golomb()):
        if number and bits.take():  # inter_ref_pic_set_prediction_flag
            bits.take()
            bits.golomb()
            pictures = sum(bits.take() or bits.take() for _ in range(pictures + 1))
        else:
            pictures = bits.golomb() + bits.golomb()
            for _ in range(pictures):
                bits.golomb()
                bits.take()
