/* Runs the program of a host entry. host/program.py is the same machine in Python, and host/registration.py
 * gives the layouts. An action that returns false here has done nothing, and Python then does it. */
#include <math.h>

#include "launcher.h"

enum { HOST_CODE, HOST_STEPS, HOST_RANKS, HOST_TENSORS, HOST_IS_GRAD_ENABLED, HOST_ALLOCATE, HOST_ACCESSORS,
       HOST_PREPARE_NAMED_STREAM, HOST_NEW_FRAME, HOST_ASSIST };
enum { NATIVE_KIND, NATIVE_OPERANDS, NATIVE_DETAIL };
enum { SITE_NAMES_A_STREAM, SITE_NEEDS_CONTEXT, SITE_ROLES, SITE_VARIANTS, SITE_RECENT };
enum { REGISTERS_ON_STACK = 2048, MAX_WAITING = 8, MAX_WAITING_WORDS = 512 };

typedef struct {
    int64_t register_count, allocation_count;
} HostHeader;

/* `width` is the bits that an integer wraps to, negated if it is signed; or TO_FLOAT32, or 0. */
typedef struct {
    int32_t opcode, out, a, b, c, width;
} HostInstruction;

typedef struct {
    int32_t kind, ndim, bits;
} Role;

/* Launches that are packed but not yet made. They go to the driver together, which costs one release of the GIL,
 * and lets its code and ours each run from a warm cache. Whatever could tell the difference makes them first. */
typedef struct {
    int count, used;
    Packed packed[MAX_WAITING];
    struct {
        PyObject *compiled; /* which keeps the kernel loaded */
        int step, operand_count;
        const Register *operands; /* for Python, should the driver refuse it */
    } origins[MAX_WAITING];
    /* Their operands and parameters. Past MAX_WAITING_WORDS is room for the largest launch. */
    Register memory[MAX_WAITING_WORDS + MAX_REGISTERS + MAX_PARAMETER_BYTES / sizeof(Register) + 3];
} Waiting;

typedef struct {
    Reading *call;
    PyObject *host, *made /* a list of the allocated arrays */, *frame /* or NULL */;
    Register *registers;
    const int32_t *operands; /* of the current action */
    int operand_count, step;
    Waiting *waiting;
} Run;

typedef struct {
    Reading reading;
    Run *run;
} SiteReading;

static double real(Register bits) {
    double number;
    memcpy(&number, &bits, sizeof number);
    return number;
}

static Register bits_of(double number) {
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

static int64_t tag_of(Register address) { return (address + ((Register)1 << 63)) >> 64; }
static Register operand(const Run *run, int at) { return run->registers[run->operands[at]]; }

/* The array that an address points into, or NULL. */
static PyObject *owner_of(const Run *run, Register address) {
    int64_t tag = tag_of(address), place = tag - run->call->register_count;
    if (place >= 0) return place < PyList_GET_SIZE(run->made) ? PyList_GET_ITEM(run->made, place) : NULL;
    return tag > 0 ? run->call->owners[tag] : NULL;
}

static bool read_view(Reading *reading, const Run *run, int first, const Role *role) {
    int64_t axes[2 * MAX_RANK];
    PyObject *owner = owner_of(run, operand(run, first));
    if (!owner || role->ndim > MAX_RANK) return false;
    if (run->call->ordered_on_stream && reading->stream != run->call->stream) { /* it must wait for the producer too */
        PyObject *capsule = export_array(reading, Py_None, owner);
        if (!capsule) return false;
        Py_DECREF(capsule);
    }
    for (int at = 0; at < 2 * role->ndim; at++) axes[at] = operand(run, first + 1 + at);
    DLTensor tensor = {(char *)(uintptr_t)operand(run, first), DL_CUDA, reading->device, role->ndim, 0, role->bits, 1,
                       axes, axes + role->ndim};
    /* The owner's type decides how a write is announced. The entry's form keeps the type alive. */
    return note_owner(reading, owner) && add_tensor(reading, &tensor, 0) && add_to_key(reading, (uintptr_t)Py_TYPE(owner));
}

static bool read_site(Reading *reading, const Run *run, PyObject *site) {
    const Reading *call = run->call;
    int at = ITEM(site, SITE_NAMES_A_STREAM) == Py_True;
    reading->key_length = reading->register_count = 0;
    reading->driver = call->driver, reading->context = call->context, reading->device = call->device;
    reading->stream = at ? (void *)(uintptr_t)operand(run, 0) : call->stream;
    reading->capture = call->capture;
    if (reading->stream != call->stream) {
        reading->capture = NOT_ASKED;
        reading->device = is_default(reading->stream) ? call->device : NO_DEVICE;
        if (!note_device_of_stream(reading) || reading->device != call->device) return false;
    }
    for (int axis = 0; axis < 3; axis++, at++) {
        if (operand(run, at) < 1 || operand(run, at) > max_block_count[axis]) return false;
        add_register(reading, operand(run, at));
    }
    for (const Role *role = BYTES_AS(Role, ITEM(site, SITE_ROLES)); at < run->operand_count; role++) {
        Register number = operand(run, at);
        bool is_read = role->kind == ROLE_array      ? read_view(reading, run, at, role)
                       : role->kind == ROLE_integer  ? add_integer(reading, number)
                       : role->kind == ROLE_constant ? add_constant(reading, number) && add_register(reading, number)
                                                     : add_register(reading, number);
        if (!is_read) return false;
        at += 1 + 2 * role->ndim;
    }
    if (ITEM(site, SITE_NEEDS_CONTEXT) == Py_True && !add_context_to_key(reading, reading->stream)) return false;
    return add_to_key(reading, reading->device);
}

/* Takes over the reference to `numbers`, which is NULL after an exception. */
static PyObject *act_in_python(Run *run, int step, PyObject *numbers, PyObject *site, PyObject *key) {
    if (numbers && !run->frame)
        run->frame = PyObject_CallFunctionObjArgs(ITEM(run->host, HOST_NEW_FRAME), run->call->arguments, run->made, NULL);
    PyObject *answer =
        numbers && run->frame ? PyObject_CallFunction(ITEM(run->host, HOST_ASSIST), "OiOOO", run->frame, step, numbers, site, key) : NULL;
    Py_XDECREF(numbers);
    return answer;
}

/* Python tries again a launch that the driver refuses. If it raises, this returns false and drops the rest. */
static bool make_waiting_launches(Run *run) {
    Waiting *waiting = run->waiting;
    bool is_well = true;
    for (int at = 0; is_well && at < waiting->count; at++) {
        if ((at += issue(run->call->driver, waiting->packed + at, waiting->count - at)) == waiting->count) break;
        PyObject *numbers = PyBytes_FromStringAndSize((const char *)waiting->origins[at].operands,
                                                      waiting->origins[at].operand_count * sizeof(Register));
        PyObject *answer = act_in_python(run, waiting->origins[at].step, numbers, Py_None, Py_None);
        is_well = answer;
        Py_XDECREF(answer);
    }
    while (waiting->count) {
        PyObject *compiled = waiting->origins[--waiting->count].compiled;
        Py_DECREF(compiled);
    }
    waiting->used = 0;
    return is_well;
}

static bool let_wait(Reading *reading, PyObject *variant) {
    Run *run = ((SiteReading *)reading)->run;
    Waiting *waiting = run->waiting;
    const Header *header = BYTES_AS(Header, ITEM(variant, VARIANT_PROGRAM));
    if (!is_on_device(reading, header)) return run_program(reading, variant); /* as were all before it */
    Register *operands = waiting->memory + waiting->used;
    if (!meets_requirements(reading, variant) || !announce_writes(reading, variant) ||
        !pack(reading, header, (char *)(operands + run->operand_count), waiting->packed + waiting->count))
        return false;
    for (int at = 0; at < run->operand_count; at++) operands[at] = operand(run, at);
    waiting->origins[waiting->count].compiled = behind(ITEM(variant, VARIANT_COMPILED));
    waiting->origins[waiting->count].step = run->step, waiting->origins[waiting->count].operand_count = run->operand_count;
    waiting->origins[waiting->count++].operands = operands;
    waiting->used += run->operand_count + header->parameter_bytes / sizeof(Register) + 2;
    return true;
}

static bool give_occupancy(Reading *reading, PyObject *variant) {
    if (!meets_requirements(reading, variant)) return false;
    for (int at = 0; at < 3; at++) reading->registers[at] = PyLong_AsLongLong(ITEM(ITEM(variant, VARIANT_DETAIL), at));
    return true;
}

/* If the launch is of a new kind, `key` is set for Python to register it by. */
static __attribute__((noinline)) bool use_site(Run *run, PyObject *site, Register *occupancy, PyObject **key) {
    SiteReading both;
    Reading *reading = &both.reading;
    both.run = run;
    if (!read_site(reading, run, site)) return false;
    PyObject *variants = find_variants(reading, ITEM(site, SITE_VARIANTS), ITEM(site, SITE_RECENT));
    bool must_prepare = !occupancy && ITEM(site, SITE_NAMES_A_STREAM) == Py_True;
    bool done = variants && (!must_prepare || prepare_stream(reading, ITEM(run->host, HOST_PREPARE_NAMED_STREAM))) &&
                run_a_variant(reading, variants, occupancy ? give_occupancy : let_wait);
    Py_XDECREF(variants);
    if (done && reading->stream == run->call->stream) run->call->capture = reading->capture;
    if (done && occupancy) memcpy(occupancy, reading->registers, 3 * sizeof *occupancy);
    if (!done && !PyErr_Occurred()) *key = key_as_bytes(reading);
    return done;
}

/* An array that no register points into is dropped, so a loop that allocates keeps only a few. */
static int64_t free_place(const Run *run) {
    const HostHeader *header = BYTES_AS(HostHeader, ITEM(run->host, HOST_CODE));
    int64_t count = PyList_GET_SIZE(run->made);
    for (int64_t place = 0; count >= header->allocation_count && place < count; place++) {
        int64_t at = 0;
        while (at < header->register_count && tag_of(run->registers[at]) != run->call->register_count + place) at++;
        if (at == header->register_count) return place;
    }
    return count;
}

/* Only torch's arrays, on the current stream of the current device. */
static bool allocate(const Run *run, PyObject *detail, int64_t place, Register *out) {
    const Reading *call = run->call;
    PyObject *allocator = ITEM(run->host, HOST_ALLOCATE);
    int model = ITEM(detail, 0) == Py_True, ndim = run->operand_count - model - 1;
    if (allocator == Py_None || ITEM(detail, 1) == Py_None || (model && (void *)(uintptr_t)operand(run, 0) != call->stream)) return false;
    if (!owner_of(run, operand(run, model)) || device_of_context(call->driver, call->context, NO_DEVICE) != call->device)
        return false;
    PyObject *arguments[] = {PyTuple_New(ndim), PyTuple_New(ndim), ITEM(detail, 1)};
    bool is_valid = arguments[0] && arguments[1];
    int64_t stride = 1;
    for (int axis = ndim - 1; is_valid && axis >= 0; axis--) {
        int64_t size = operand(run, model + 1 + axis);
        PyTuple_SET_ITEM(arguments[0], axis, PyLong_FromLongLong(size));
        PyTuple_SET_ITEM(arguments[1], axis, PyLong_FromLongLong(stride));
        is_valid = size > 0 && !__builtin_mul_overflow(stride, size, &stride) && !PyErr_Occurred();
    }
    PyObject *tensor = is_valid ? PyObject_Vectorcall(allocator, arguments, 3, NULL) : NULL;
    Py_XDECREF(arguments[0]);
    Py_XDECREF(arguments[1]);
    char *address;
    bool is_kept = tensor && !BYTES_AS(TorchAccessors, ITEM(run->host, HOST_ACCESSORS))->address(tensor + 1, &address) &&
                   !(place < PyList_GET_SIZE(run->made) ? PySequence_SetItem(run->made, place, tensor)
                                                        : PyList_Append(run->made, tensor));
    Py_XDECREF(tensor);
    if (is_kept) *out = (Register)(call->register_count + place) << 64 | (uintptr_t)address;
    return is_kept;
}

/* A new reference to the array if the operands describe all of it, and else NULL. */
static __attribute__((noinline)) PyObject *whole_array(const Run *run, int first, int count) {
    PyObject *owner = owner_of(run, operand(run, first)), *accessors = ITEM(run->host, HOST_ACCESSORS);
    int64_t tag = tag_of(operand(run, first));
    Reading own;
    const Register *layout = own.registers;
    if (!owner) return NULL;
    if (tag < run->call->register_count) {
        layout = run->call->registers + tag;
        own.register_count = 1 + 2 * BYTES_AS(uint8_t, ITEM(run->host, HOST_RANKS))[tag];
    } else {
        own.key_length = own.register_count = 0, own.device = NO_DEVICE;
        if (accessors == Py_None || !read_array(&own, STEP_accessed_tensor, accessors, owner)) return NULL;
    }
    for (int at = 0; at < count; at++)
        if (own.register_count != count || (int64_t)layout[at] != (int64_t)operand(run, first + at)) return NULL;
    return Py_NewRef(owner);
}

static PyObject *whole_arrays(const Run *run, PyObject *counts) {
    PyObject *arrays = PyTuple_New(PyBytes_GET_SIZE(counts));
    for (int at = 0, first = 0; arrays && at < PyBytes_GET_SIZE(counts); first += BYTES_AS(uint8_t, counts)[at++]) {
        PyObject *array = whole_array(run, first, BYTES_AS(uint8_t, counts)[at]);
        if (array)
            PyTuple_SET_ITEM(arrays, at, array);
        else
            Py_CLEAR(arrays);
    }
    return arrays;
}

/* The operands are followed by `place`, if that is not negative. */
static PyObject *ask_python(Run *run, int64_t place, PyObject *site, PyObject *key) {
    int count = run->operand_count + (place >= 0);
    PyObject *numbers = make_waiting_launches(run) ? PyBytes_FromStringAndSize(NULL, count * sizeof(Register)) : NULL;
    for (int at = 0; numbers && at < count; at++) {
        Register number = at < run->operand_count ? operand(run, at) : place;
        memcpy(PyBytes_AS_STRING(numbers) + at * sizeof number, &number, sizeof number);
    }
    return act_in_python(run, run->step, numbers, site ? site : Py_None, key ? key : Py_None);
}

/* Whether the waiting launches leave no room, or the action may free an array or order streams. */
static inline bool must_launch_first(const Run *run, int kind, PyObject *detail, int64_t place) {
    if (run->waiting->count == MAX_WAITING || run->waiting->used > MAX_WAITING_WORDS) return true;
    if (kind == ACT_allocate) return place < PyList_GET_SIZE(run->made);
    bool has_site = (kind == ACT_launch || kind == ACT_occupancy) && PyList_GET_SIZE(detail);
    if (!has_site || ITEM(PyList_GET_ITEM(detail, 0), SITE_NAMES_A_STREAM) != Py_True) return false;
    return (void *)(uintptr_t)operand(run, 0) != run->call->stream || ITEM(run->host, HOST_PREPARE_NAMED_STREAM) != Py_None;
}

/* False once the call is over. Then `result` is the entry's, or NULL after an exception. */
static bool act(Run *run, int index, Register *out, PyObject **result) {
    PyObject *step = ITEM(ITEM(run->host, HOST_STEPS), index), *detail = ITEM(step, NATIVE_DETAIL), *site = NULL, *key = NULL;
    int kind = *BYTES_AS(char, ITEM(step, NATIVE_KIND));
    run->step = index, run->operands = BYTES_AS(int32_t, ITEM(step, NATIVE_OPERANDS));
    run->operand_count = PyBytes_GET_SIZE(ITEM(step, NATIVE_OPERANDS)) / sizeof *run->operands;
    int64_t place = kind == ACT_allocate ? free_place(run) : -1;
    if (must_launch_first(run, kind, detail, place) && !make_waiting_launches(run)) return false;
    bool done = false;
    switch (kind) {
    case ACT_launch:
    case ACT_occupancy:
        site = PyList_GET_SIZE(detail) ? Py_NewRef(PyList_GET_ITEM(detail, 0)) : NULL;
        done = site && use_site(run, site, kind == ACT_occupancy ? out : NULL, &key);
        break;
    case ACT_allocate: done = allocate(run, detail, place, out); break;
    case ACT_return_constant: *result = Py_NewRef(detail); break;
    case ACT_return_array: *result = whole_array(run, 0, run->operand_count); break;
    case ACT_return_arrays: *result = whole_arrays(run, detail); break;
    }
    PyObject *answer = done || *result || is_interrupted() ? NULL : ask_python(run, place, site, key);
    Py_XDECREF(site);
    Py_XDECREF(key);
    if (answer && kind >= ACT_return_anything) *result = answer;
    if (!answer || *result) return done;
    memcpy(out, PyBytes_AS_STRING(answer), PyBytes_GET_SIZE(answer));
    Py_DECREF(answer);
    return true;
}

static Register to_integer(double number, Register lowest, Register highest) {
    return isnan(number) ? 0 : number <= (double)lowest ? lowest : number >= (double)highest ? highest : (Register)number;
}

static __attribute__((noinline)) Register wrapped(Register number, int width) {
    if (width == -64) return (int64_t)number;
    if (width == TO_FLOAT32) return bits_of((float)real(number));
    int spare = 64 - abs(width);
    return width < 0 ? (Register)((int64_t)((uint64_t)number << spare) >> spare) : (uint64_t)number << spare >> spare;
}

/* It jumps from one instruction straight to the next, as `meets_requirements` does. */
static PyObject *interpret(Run *run, const HostInstruction *first) {
    static const void *const labels[] = {INSTRUCTIONS(AS_LABEL) HOST_INSTRUCTIONS(AS_LABEL)};
    Register *registers = run->registers, value;
    PyObject *result = NULL;
    const HostInstruction *it = first;
#define A registers[it->a]
#define B registers[it->b]
#define GO_TO(instruction) goto *labels[(it = (instruction))->opcode]
#define GIVE(number) registers[it->out] = it->width ? wrapped(number, it->width) : (number); GO_TO(it + 1)
#define AS_CASE(name) do_##name: execute(DO_##name, A, B, registers + it->c, &value); GIVE(value);
    GO_TO(first);
    INSTRUCTIONS(AS_CASE) /* what overflows keeps its low bits */
do_act:
    if (!act(run, it->a, registers + it->out, &result)) return result;
    GO_TO(it + 1);
do_jump:
    if (A) GO_TO(it + 1);
    if (first + it->out <= it && PyErr_CheckSignals()) return NULL;
    GO_TO(first + it->out);
do_move: GIVE(A);
do_float_add: GIVE(bits_of(real(A) + real(B)));
do_float_sub: GIVE(bits_of(real(A) - real(B)));
do_float_mul: GIVE(bits_of(real(A) * real(B)));
do_float_div: GIVE(bits_of(real(A) / real(B)));
do_float_eq: GIVE(real(A) == real(B));
do_float_ne: GIVE(real(A) != real(B));
do_float_lt: GIVE(real(A) < real(B));
do_float_le: GIVE(real(A) <= real(B));
do_float_gt: GIVE(real(A) > real(B));
do_float_ge: GIVE(real(A) >= real(B));
do_float_call: GIVE(bits_of(((double (*)(double, double))(uintptr_t)registers[it->c])(real(A), real(B))));
do_from_integer: GIVE(bits_of(A == (int64_t)A ? (double)(int64_t)A : (double)A));
do_to_integer: GIVE(to_integer(real(A), B, registers[it->c]));
do_bit_length: GIVE(A ? 64 - __builtin_clzll(A) : 0);
#undef A
#undef B
#undef GO_TO
#undef GIVE
#undef AS_CASE
}

/* Whether autograd must hear of this call. Python then tells it, around a call that does not ask. */
static bool needs_gradient(const Reading *call, PyObject *host) {
    PyObject *tensors = ITEM(host, HOST_TENSORS);
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(tensors); at++) {
        PyObject *tensor = call->owners[PyLong_AsSsize_t(ITEM(tensors, at))];
        if (!(*(TorchTensor **)(tensor + 1))->autograd) continue;
        if (may_have_tangents()) return true;
        PyObject *is_enabled = PyObject_CallNoArgs(ITEM(host, HOST_IS_GRAD_ENABLED));
        Py_XDECREF(is_enabled);
        if (is_enabled == Py_False) return false;
        PyObject *is_needed = is_enabled ? PyObject_GetAttrString(tensor, "requires_grad") : NULL;
        Py_XDECREF(is_needed);
        if (is_needed != Py_False) return true;
    }
    return false;
}

/* True if the program has started, whatever came of it. */
static bool run_host(Reading *call, PyObject *variant) {
    PyObject *host = ITEM(variant, VARIANT_DETAIL);
    if (!meets_requirements(call, variant) || (call->minds_gradients && needs_gradient(call, host))) return false;
    const HostHeader *header = BYTES_AS(HostHeader, ITEM(host, HOST_CODE));
    size_t size = header->register_count * sizeof(Register);
    Register few[REGISTERS_ON_STACK], *registers = size <= sizeof few ? few : PyMem_Malloc(size);
    Waiting waiting;
    waiting.count = waiting.used = 0;
    Run run = {call, host, PyList_New(0), NULL, registers, .waiting = &waiting};
    if (registers && run.made) {
        memcpy(registers, header + 1, size);
        memcpy(registers, call->registers, call->register_count * sizeof *registers);
        call->result = interpret(&run, (const HostInstruction *)((const char *)(header + 1) + size));
    }
    if (registers != few) PyMem_Free(registers);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (!make_waiting_launches(&run)) { /* its error came first */
        Py_CLEAR(call->result);
        Py_XDECREF(type);
        Py_XDECREF(value);
        Py_XDECREF(traceback);
        PyErr_Fetch(&type, &value, &traceback);
    }
    Py_XDECREF(run.frame);
    Py_XDECREF(run.made);
    PyErr_Restore(type, value, traceback);
    return registers && run.made;
}
