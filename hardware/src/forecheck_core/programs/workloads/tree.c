// An AVL tree on the heap. Each key that is drawn is added if it is absent, and removed if it is there.
#include <stdlib.h>

#include "workload.h"

enum { DRAWS = 28 * SCALE, KEYS = 40 * SCALE };

typedef struct Node {
    struct Node *child[2];
    uint32_t key;
    int height;
} Node;

static int height(const Node *node) { return node ? node->height : 0; }

static Node *measured(Node *node) {
    const int left = height(node->child[0]), right = height(node->child[1]);
    node->height = 1 + (left > right ? left : right);
    return node;
}

static Node *lift(Node *node, int side) {
    Node *top = node->child[side];
    node->child[side] = top->child[!side];
    top->child[!side] = measured(node);
    return measured(top);
}

static Node *balanced(Node *node) {
    const int lean = height(node->child[1]) - height(node->child[0]), side = lean > 0;
    if (lean >= -1 && lean <= 1)
        return measured(node);
    Node *heavy = node->child[side];
    if (height(heavy->child[!side]) > height(heavy->child[side]))
        node->child[side] = lift(heavy, !side);
    return lift(node, side);
}

static Node *toggle(Node *node, uint32_t key) {
    if (!node) {
        node = malloc(sizeof *node);
        *node = (Node){.key = key, .height = 1};
        return node;
    }
    int side = key > node->key;
    if (key == node->key) {
        Node *next = node->child[1];
        if (!next) {
            next = node->child[0];
            free(node);
            return next;
        }
        while (next->child[0])
            next = next->child[0];
        key = node->key = next->key;
        side = 1;
    }
    node->child[side] = toggle(node->child[side], key);
    return balanced(node);
}

static uint32_t walk(const Node *node, uint32_t checksum) {
    return node ? walk(node->child[1], fold(walk(node->child[0], checksum), node->key)) : checksum;
}

int main(void) {
    uint32_t state = first_state();
    Node *root = 0;
    for (int draw = 0; draw < DRAWS; draw++)
        root = toggle(root, next_random(&state) % KEYS);
    print_checksum(fold(walk(root, 0), height(root)));
}
