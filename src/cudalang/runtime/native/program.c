/* Runs a program: checks its requirements, packs the parameters and launches. program.py gives the layout. */
#include <math.h>

#include "launcher.h"

enum { MAX_ATTRIBUTES = 4, COOPERATIVE_ATTRIBUTE = 2 };
enum { TILED, IM2COL, IM2COL_WIDE };
typedef unsigned __int128 Bits;

typedef struct {
    int64_t kernel, primary_context /* or 0 */, is_captured /* the address of a bool */;
    int64_t block[3], shared_bytes, parameter_bytes, input_count;
    int64_t constant_count, instruction_count, slot_count, map_count, encoding_count, attribute_count;
} Header;

typedef struct {
    int64_t low, high;
} Constant;

/* The operands are registers, and the result goes in the next one. If it is required, it must not be 0. */
typedef struct {
    int64_t opcode, is_required, a, b, c;
} Instruction;

/* The low bytes of a register; or for a tensor map made on the host, the bytes that it points to. */
typedef struct {
    int64_t offset, source;
} Slot;

typedef struct {
    int64_t offset, function, data_type, rank, wide_mode, interleave, swizzle, l2_promotion, oob_fill, bit_to_clear;
    int64_t is_small, address, shape[TENSOR_MAP_MAX_RANK], byte_strides[TENSOR_MAP_MAX_RANK]; /* registers */
    int64_t tile[TENSOR_MAP_MAX_RANK], lower[TENSOR_MAP_MAX_RANK], upper[TENSOR_MAP_MAX_RANK];
    int64_t steps[TENSOR_MAP_MAX_RANK];
} Encoding;

typedef struct {
    int64_t id, words[3];
} Attribute;

static bool to_double(Register number, Register *out) {
    double exact = number;
    uint64_t bits;
    memcpy(&bits, &exact, sizeof bits);
    *out = bits;
    return (Register)exact == number; /* or else a narrower float would be rounded twice */
}

static bool to_float(uint64_t bits, Register *out) {
    double number;
    memcpy(&number, &bits, sizeof number);
    float rounded = number;
    uint32_t narrow;
    memcpy(&narrow, &rounded, sizeof narrow);
    *out = narrow;
    return isfinite(rounded) || !isfinite(number);
}

/* To a 16-bit format, for zeros and normal numbers only. */
static bool to_half(uint64_t bits, int fraction_bits, Register *out) {
    uint64_t sign = bits >> 63 << 15, magnitude = bits << 1 >> 1;
    int dropped = 52 - fraction_bits, bias = (1 << (14 - fraction_bits)) - 1;
    uint64_t rounded = (magnitude + (UINT64_C(1) << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped;
    int64_t rebiased = (int64_t)rounded - ((int64_t)(1023 - bias) << fraction_bits);
    *out = sign | (magnitude ? rebiased : 0);
    return !magnitude || (rebiased > 1 << fraction_bits && rebiased >> fraction_bits <= 2 * bias);
}

/* By halves, since GCC 12 at -O3 can drop the mask from the count of a 128-bit shift. */
static inline Register shifted_right(Register number, int count) {
    int64_t high = number >> 64;
    return (Bits)(high >> count) << 64 | (uint64_t)number >> count | (uint64_t)high << 1 << (63 - count);
}

/* As abi/expressions.py, whose integers are unbounded: what overflows here is left to Python. */
static inline bool execute(int opcode, Register a, Register b, const Register *c, Register *out) {
    bool are_small = !((a | b) >> 63); /* then one machine instruction divides them */
    switch (opcode) {
    case DO_add: return !__builtin_add_overflow(a, b, out);
    case DO_sub: return !__builtin_sub_overflow(a, b, out);
    case DO_mul: return !__builtin_mul_overflow(a, b, out);
    case DO_shl: return !__builtin_mul_overflow(a, (Register)(UINT64_C(1) << (b & 63)), out);
    case DO_div:
        if (b == -1) return !__builtin_sub_overflow((Register)0, a, out);
        *out = !b ? 0 : are_small ? (Register)((uint64_t)a / (uint64_t)b) : a / b;
        break;
    case DO_rem: *out = b == -1 ? 0 : !b ? a : are_small ? (Register)((uint64_t)a % (uint64_t)b) : a % b; break;
    case DO_and: *out = a & b; break;
    case DO_or: *out = a | b; break;
    case DO_xor: *out = a ^ b; break;
    case DO_shr: *out = shifted_right(a, b & 63); break;
    case DO_min: *out = a < b ? a : b; break;
    case DO_max: *out = a > b ? a : b; break;
    case DO_eq: *out = a == b; break;
    case DO_ne: *out = a != b; break;
    case DO_lt: *out = a < b; break;
    case DO_le: *out = a <= b; break;
    case DO_gt: *out = a > b; break;
    case DO_ge: *out = a >= b; break;
    case DO_select: *out = a ? b : *c; break;
    case DO_wrap: *out = (Register)(((Bits)a - b) & (((Bits)1 << *c) - 1)) + b; break;
    case DO_to_double: return to_double(a, out);
    case DO_to_float: return to_float(a, out);
    case DO_to_half: return to_half(a, b, out);
    default: return false;
    }
    return true;
}

static bool encode(const Encoding *encoding, const Register *registers, const Driver *driver, char *parameters) {
    _Alignas(TENSOR_MAP_BYTES) char map[TENSOR_MAP_BYTES];
    uint64_t shape[TENSOR_MAP_MAX_RANK], strides[TENSOR_MAP_MAX_RANK];
    uint32_t tile[TENSOR_MAP_MAX_RANK], steps[TENSOR_MAP_MAX_RANK];
    int lower[TENSOR_MAP_MAX_RANK], upper[TENSOR_MAP_MAX_RANK], status;
    for (int axis = 0; axis < TENSOR_MAP_MAX_RANK; axis++) {
        shape[axis] = registers[encoding->shape[axis]];
        strides[axis] = registers[encoding->byte_strides[axis]];
        tile[axis] = encoding->tile[axis];
        steps[axis] = encoding->steps[axis];
        lower[axis] = encoding->lower[axis];
        upper[axis] = encoding->upper[axis];
    }
#define ARRAY map, encoding->data_type, encoding->rank, (void *)(uintptr_t)registers[encoding->address], shape, strides
#define TRAVERSAL steps, encoding->interleave
#define PLACEMENT encoding->swizzle, encoding->l2_promotion, encoding->oob_fill
    if (encoding->function == TILED)
        status = driver->encode_tiled(ARRAY, tile, TRAVERSAL, PLACEMENT);
    else if (encoding->function == IM2COL)
        status = driver->encode_im2col(ARRAY, lower, upper, tile[0], tile[1], TRAVERSAL, PLACEMENT);
    else
        status = driver->encode_im2col_wide(ARRAY, *lower, *upper, tile[0], tile[1], TRAVERSAL, encoding->wide_mode,
                                            PLACEMENT);
    if (registers[encoding->is_small]) map[encoding->bit_to_clear / 8] &= ~(1 << encoding->bit_to_clear % 8);
    memcpy(parameters + encoding->offset, map, sizeof map);
    return status == 0;
}

static const Instruction *instructions_of(const Header *header) {
    return (const Instruction *)((const Constant *)(header + 1) + header->constant_count);
}

/* All that the driver is given for one launch. */
typedef struct {
    CULaunchConfig config;
    void *kernel, *extra[5];
    size_t size;
    CULaunchAttribute attributes[MAX_ATTRIBUTES];
} Packed;

/* `parameters` has room for one word more than the kernel takes. */
static inline bool pack(Reading *reading, const Header *header, char *parameters, Packed *packed) {
    const Driver *driver = reading->driver;
    const Register *registers = reading->registers;
    const Slot *slots = (const Slot *)(instructions_of(header) + header->instruction_count), *maps = slots + header->slot_count;
    const Encoding *encodings = (const Encoding *)(maps + header->map_count);
    const Attribute *wanted = (const Attribute *)(encodings + header->encoding_count);
    /* Slots come in rising order and before the maps, so each can be written whole, over what follows it. */
    for (const Slot *slot = slots; slot < maps; slot++)
        memcpy(parameters + slot->offset, registers + slot->source, sizeof(uint64_t));
    for (const Slot *map = maps; map < maps + header->map_count; map++)
        memcpy(parameters + map->offset, (const void *)(uintptr_t)registers[map->source], TENSOR_MAP_BYTES);
    for (int at = 0; at < header->encoding_count; at++)
        if (!encode(encodings + at, registers, driver, parameters)) return false;

    bool is_cooperative = false;
    for (int at = 0; at < header->attribute_count; at++) {
        is_cooperative |= wanted[at].id == COOPERATIVE_ATTRIBUTE;
        const int64_t *words = wanted[at].words;
        packed->attributes[at] = (CULaunchAttribute){wanted[at].id, {{words[0], words[1], words[2]}}};
    }
    packed->config = (CULaunchConfig){
        .grid = {registers[0], registers[1], registers[2]},
        .block = {header->block[0], header->block[1], header->block[2]},
        .shared_bytes = registers[header->shared_bytes],
        .stream = reading->stream,
        .attributes = packed->attributes,
        .attribute_count = header->attribute_count,
    };
    void *extra[] = {CU_PARAMETER_BUFFER, parameters, CU_PARAMETER_BUFFER_SIZE, &packed->size, CU_PARAMETERS_END};
    memcpy(packed->extra, extra, sizeof extra);
    packed->kernel = (void *)header->kernel, packed->size = header->parameter_bytes;
    bool *is_captured = (bool *)header->is_captured;
    if ((!*is_captured || is_cooperative) && (uintptr_t)reading->stream > LEGACY_DEFAULT_STREAM) {
        if (reading->capture == NOT_ASKED && driver->is_capturing(reading->stream, &reading->capture)) return false;
        if (reading->capture) *is_captured = true;
        /* The driver cannot capture one whose parameters are a buffer, and Python passes them singly. */
        if (reading->capture && is_cooperative) return false;
    }
    return true;
}

/* Returns how many of the launches were made, before one that the driver refused. */
static inline int issue(const Driver *driver, Packed *launches, int count) {
    Packed *next = launches;
    Py_BEGIN_ALLOW_THREADS /* a launch blocks when the GPU's queue is full */
    while (next < launches + count && !driver->launch(&next->config, next->kernel, NULL, next->size ? next->extra : NULL)) next++;
    Py_END_ALLOW_THREADS
    return next - launches;
}

static inline bool is_on_device(const Reading *reading, const Header *header) {
    void *context = reading->context;
    return context && (context == (void *)header->primary_context ||
                       device_of_context(reading->driver, context, NO_DEVICE) == reading->device);
}

bool meets_requirements(Reading *reading, PyObject *variant) {
    const Header *header = BYTES_AS(Header, ITEM(variant, VARIANT_PROGRAM));
    const Instruction *it = instructions_of(header), *end = it + header->instruction_count;
    Register *registers = reading->registers;
    if (header->input_count != reading->register_count) return false;
    memcpy(registers + MAX_REGISTERS, header + 1, header->constant_count * sizeof(Constant));
    /* Each instruction ends in its own jump to the next, which the processor predicts far better than one switch. */
    static const void *const labels[] = {INSTRUCTIONS(AS_LABEL)};
    Register *result = registers + reading->register_count;
#define GO_ON()                   \
    if (it == end) return true;   \
    goto *labels[it->opcode]
#define AS_CASE(name)                                                                                                    \
    do_##name:                                                                                                           \
    if (!execute(DO_##name, registers[it->a], registers[it->b], registers + it->c, result) || (it->is_required && !*result)) \
        return false;                                                                                                    \
    it++, result++;                                                                                                      \
    GO_ON();
    GO_ON();
    INSTRUCTIONS(AS_CASE)
#undef GO_ON
#undef AS_CASE
}

bool run_program(Reading *reading, PyObject *variant) {
    const Header *header = BYTES_AS(Header, ITEM(variant, VARIANT_PROGRAM));
    const Driver *driver = reading->driver;
    if (!meets_requirements(reading, variant) || !announce_writes(reading, variant)) return false;

    _Alignas(TENSOR_MAP_BYTES) char parameters[MAX_PARAMETER_BYTES + sizeof(uint64_t)];
    Packed packed;
    void *popped, *primary = (void *)header->primary_context;
    bool must_switch = !is_on_device(reading, header);
    if (must_switch && (!primary || driver->push_context(primary))) return false;
    bool launched = pack(reading, header, parameters, &packed) && issue(driver, &packed, 1);
    if (must_switch) driver->pop_context(&popped);
    return launched;
}
