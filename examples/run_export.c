/* Runs one rank of a BERT-like encoder, such as MiniLM, that `autoparallel export` wrote, on stock ONNX Runtime.
 *
 *   mpiexec -n 2 ./run_export minilm.ranks 101,7592,2088,102 101,2204,2851,102
 *
 * Each argument after the directory is one row of token ids. Rank 0 prints each output: a line with its name and shape,
 * and then a line of numbers for each entry of all dims but the last. docs/exporting.md says how to build it.
 */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <onnxruntime_c_api.h>

enum { PATH_BYTES = 4096, MAX_VALUES = 8, MAX_DIMS = 8 };

typedef struct {
    int64_t shape[2]; /* the batch size and the sequence length */
    char **rows;
} Batch;

static const OrtApi *ort;

static void fail(const char *cause, const char *subject) {
    fprintf(stderr, "run_export: %s%s\n", cause, subject);
    raise(SIGTERM); /* before MPI_Init, mpiexec ignores a plain exit, and the other ranks would hang */
    exit(EXIT_FAILURE);
}

static void check_status(const OrtStatus *status) {
    if (status) {
        fail(ort->GetErrorMessage(status), "");
    }
}

/* An application that uses MPI itself would call MPI_Comm_rank instead. */
static int get_rank(void) {
    const char *rank = getenv("PMI_RANK") ? getenv("PMI_RANK") : getenv("OMPI_COMM_WORLD_RANK");
    if (!rank) {
        fail("start it with mpiexec", "");
    }
    return atoi(rank);
}

/* An export needs only this from the application: register the op library, and load this rank's model. */
static OrtSession *create_session(const OrtEnv *env, const char *directory, int rank) {
    char library[PATH_BYTES], model[PATH_BYTES];
    if (snprintf(library, sizeof library, "%s/libautoparallel_ops.so", directory) >= PATH_BYTES ||
        snprintf(model, sizeof model, "%s/rank%d.onnx", directory, rank) >= PATH_BYTES) {
        fail("the path is too long: ", directory);
    }
    OrtSessionOptions *options;
    OrtSession *session;
    check_status(ort->CreateSessionOptions(&options));
    check_status(ort->SetIntraOpNumThreads(options, 1)); /* by default every rank would take all cores */
    check_status(ort->RegisterCustomOpsLibrary_V2(options, library));
    check_status(ort->CreateSession(env, model, options, &session));
    ort->ReleaseSessionOptions(options);
    return session;
}

static int64_t count_tokens(const char *row) {
    int64_t count = 1;
    for (; *row; row++) {
        count += *row == ',';
    }
    return count;
}

static void read_tokens(const char *row, int64_t count, int64_t *ids) {
    const char *next = row;
    for (int64_t token = 0; token < count; token++) {
        char *end;
        ids[token] = strtoll(next, &end, 10);
        if (end == next || *end != (token + 1 < count ? ',' : '\0')) {
            fail("each row needs as many comma-separated token ids as the first: ", row);
        }
        next = end + 1;
    }
}

/* Creates the global input. The rank's model slices its own shard. */
static OrtValue *make_input(OrtAllocator *allocator, const char *name, Batch batch) {
    const int64_t rows = batch.shape[0], tokens = batch.shape[1];
    OrtValue *value;
    void *data;
    check_status(ort->CreateTensorAsOrtValue(allocator, batch.shape, 2, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &value));
    check_status(ort->GetTensorMutableData(value, &data));
    int64_t *elements = data;
    if (strcmp(name, "input_ids") == 0) {
        for (int64_t row = 0; row < rows; row++) {
            read_tokens(batch.rows[row], tokens, elements + row * tokens);
        }
        return value;
    }
    const int is_mask = strcmp(name, "attention_mask") == 0;
    if (!is_mask && strcmp(name, "token_type_ids") != 0) {
        fail("an encoder has no input ", name);
    }
    for (int64_t index = 0; index < rows * tokens; index++) {
        elements[index] = is_mask;
    }
    return value;
}

static void print_output(const char *name, OrtValue *value) {
    OrtTensorTypeAndShapeInfo *info;
    ONNXTensorElementDataType type;
    size_t dims, count;
    int64_t shape[MAX_DIMS];
    check_status(ort->GetTensorTypeAndShape(value, &info));
    check_status(ort->GetTensorElementType(info, &type));
    check_status(ort->GetDimensionsCount(info, &dims));
    if (type != ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT || dims == 0 || dims > MAX_DIMS) {
        fail("cannot print an output that is not a float32 array: ", name);
    }
    check_status(ort->GetDimensions(info, shape, dims));
    check_status(ort->GetTensorShapeElementCount(info, &count));
    ort->ReleaseTensorTypeAndShapeInfo(info);

    printf("%s", name);
    for (size_t dim = 0; dim < dims; dim++) {
        printf(" %" PRId64, shape[dim]);
    }
    void *data;
    check_status(ort->GetTensorMutableData(value, &data));
    for (size_t index = 0; index < count; index++) {
        printf("%c%.9g", index % (size_t)shape[dims - 1] ? ' ' : '\n', (double)((const float *)data)[index]);
    }
    printf("\n");
}

static void run_session(OrtSession *session, Batch batch, int should_print) {
    OrtAllocator *allocator;
    size_t input_count, output_count;
    char *input_names[MAX_VALUES], *output_names[MAX_VALUES];
    OrtValue *inputs[MAX_VALUES], *outputs[MAX_VALUES] = {0};
    check_status(ort->GetAllocatorWithDefaultOptions(&allocator));
    check_status(ort->SessionGetInputCount(session, &input_count));
    check_status(ort->SessionGetOutputCount(session, &output_count));
    if (input_count > MAX_VALUES || output_count > MAX_VALUES) {
        fail("the model has more inputs or outputs than an encoder", "");
    }
    /* A rank's file lists only the inputs that it needs. */
    for (size_t index = 0; index < input_count; index++) {
        check_status(ort->SessionGetInputName(session, index, allocator, &input_names[index]));
        inputs[index] = make_input(allocator, input_names[index], batch);
    }
    for (size_t index = 0; index < output_count; index++) {
        check_status(ort->SessionGetOutputName(session, index, allocator, &output_names[index]));
    }
    check_status(ort->Run(session, NULL, (const char *const *)input_names, (const OrtValue *const *)inputs, input_count,
                          (const char *const *)output_names, output_count, outputs));
    for (size_t index = 0; index < output_count; index++) {
        if (should_print) {
            print_output(output_names[index], outputs[index]);
        }
        ort->ReleaseValue(outputs[index]);
        check_status(ort->AllocatorFree(allocator, output_names[index]));
    }
    for (size_t index = 0; index < input_count; index++) {
        ort->ReleaseValue(inputs[index]);
        check_status(ort->AllocatorFree(allocator, input_names[index]));
    }
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fail("usage: mpiexec -n RANKS run_export DIR ID,ID,... [ID,ID,...]...", "");
    }
    ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    if (!ort) {
        fail("ONNX Runtime is older than the headers that this was built with", "");
    }
    const Batch batch = {{argc - 2, count_tokens(argv[2])}, argv + 2};
    const int rank = get_rank();
    OrtEnv *env;
    check_status(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "run_export", &env));
    OrtSession *session = create_session(env, argv[1], rank);
    run_session(session, batch, rank == 0);
    ort->ReleaseSession(session);
    ort->ReleaseEnv(env);
    return EXIT_SUCCESS;
}
